"""The names that a request's `model` may give."""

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
        self._adapters = adapters
        self._common = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "pagedmoe",
            "root": root,
            "max_model_len": max_model_len,
        }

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
