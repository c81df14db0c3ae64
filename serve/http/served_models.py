"""The names that a request's `model` may give."""

import copy
import time
from collections.abc import Sequence
from typing import Any

from ...common.errors import UserError
from .errors import ApiError


class ServedModels:
    def __init__(self, names: Sequence[str], root: str, max_model_len: int, adapters: Sequence[str] = ()) -> None:
        """`names` all stand for the model at `root` with no adapter. Metrics carry the first."""
        if shared := set(names) & set(adapters):
            raise UserError(f"The model and an adapter are both named {min(shared)}; use --adapter=NAME=PATH")
        self.base = names[0]
        self.names = [*adapters, *names]  # A client that takes the first gets the model that its user tuned.
        self._adapters = list(adapters)
        self._common = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "pagedmoe",
            "root": root,
            "max_model_len": max_model_len,
        }

    def with_adapter(self, name: str) -> "ServedModels":
        """It comes last, so that a request with no model gets what it got before."""
        if name in self.names:
            unload = "unload it first, or " * (name in self._adapters)
            raise UserError(f"A model named {name!r} is served already; {unload}choose another lora_name")
        return self._changed([*self.names, name], [*self._adapters, name])

    def without_adapter(self, name: str) -> "ServedModels":
        if name not in self._adapters:
            message = f"There is no adapter {name!r}; the loaded ones are {', '.join(self._adapters) or 'none'}"
            raise ApiError(404, message, "lora_name", "model_not_found")
        return self._changed(*([other for other in names if other != name] for names in (self.names, self._adapters)))

    def _changed(self, names: list[str], adapters: list[str]) -> "ServedModels":
        other = copy.copy(self)
        other.names, other._adapters = names, adapters
        return other

    def find(self, name: str | None) -> str:
        """A request that names no model gets the first."""
        if name and name not in self.names:
            message = f"The model `{name}` does not exist; this server has {', '.join(self.names)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return name or self.names[0]

    def adapter(self, name: str | None) -> str | None:
        found = self.find(name)
        return found if found in self._adapters else None

    def describe(self, name: str) -> dict[str, Any]:
        return {"id": self.find(name), **self._common, "parent": self.base if self.adapter(name) else None}
