"""Typed reading of a model's JSON files."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common.errors import UserError


@dataclasses.dataclass(frozen=True)
class Config:
    """A JSON object in which null means "not set"."""

    values: Mapping[str, Any]
    origin: str  # For errors.

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        if optional and not path.exists():
            return cls({}, str(path))
        try:
            values = json.loads(path.read_bytes())  # From bytes, `json` detects UTF-16 and byte-order marks.
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path}: {error}. Repair the file or download it again") from error
        if not isinstance(values, dict):
            raise UserError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def get[V, D](self, key: str, kind: type[V], default: D) -> V | D:
        value: Any = self.values.get(key)
        if value is None:
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise UserError(f"{key} in {self.origin} is {value!r}, but must be of type {kind.__name__}")
        return value

    def require[V](self, key: str, kind: type[V]) -> V:
        value = self.get(key, kind, None)
        if value is None:
            raise UserError(f"{self.origin} does not set {key}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """A positive integer."""
        value = self.require(key, int) if default is None else self.get(key, int, default)
        if value < 1:
            raise UserError(f"{key} in {self.origin} is {value}, but must be at least 1")
        return value

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict, {}), self.origin)

    def joined(self, other: Mapping[str, Any], spellings: str) -> "Config":
        """With the same settings in another spelling. `spellings` names the two, for the error if they disagree."""
        values = {key: value for key, value in self.values.items() if value is not None}
        for key, value in other.items():
            if isinstance(value, dict) and isinstance(values.get(key), dict):
                values[key] = self.section(key).joined(value, spellings).values
            elif value is not None and values.setdefault(key, value) != value:
                raise UserError(
                    f"{spellings} in {self.origin} disagree: {key} is both {values[key]!r} and {value!r}; remove one"
                )
        return Config(values, self.origin)

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config(defaults | {key: value for key, value in self.values.items() if value is not None}, self.origin)
