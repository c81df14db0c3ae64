"""The names that a request's `model` may give."""

import time
from collections.abc import Sequence
from typing import Any

from .errors import ApiError


class ServedModels:
    def __init__(self, names: Sequence[str], root: str, max_model_len: int) -> None:
        """`names` all stand for the model at `root`. Metrics carry the first."""
        self.names = names
        self._common = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "pagedmoe",
            "root": root,
            "parent": None,
            "max_model_len": max_model_len,
        }

    def find(self, name: str | None) -> str:
        """A request that names no model gets the first."""
        if name and name not in self.names:
            message = f"The model `{name}` does not exist; this server has {', '.join(self.names)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return name or self.names[0]

    def describe(self, name: str) -> dict[str, Any]:
        return {"id": self.find(name), **self._common}
