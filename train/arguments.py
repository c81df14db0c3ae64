"""From a Python call's keyword arguments to the dataclasses that declare them, as `cli/options.py` does for flags."""

import dataclasses
import os
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..common.documents import read_yaml
from ..common.options import declared, typed
from ..common.suggestions import unexpected_argument


class Arguments:
    """`config` names a YAML file of further values, as the flag does. None stands for a default."""

    def __init__(self, function: str, values: Mapping[str, Any]) -> None:
        given = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in values.items() if x is not None}
        config = given.pop("config", None)
        self._function, self._known = function, list[str]()
        self.values = {
            key: x for key, x in (read_yaml(Path(config)) if config else {}).items() if x is not None
        } | given

    def take[T](self, options: Callable[..., T], only: Container[str] | None = None, **fixed: Any) -> T:
        for field, option in declared(options):
            if (only is None or field.name in only) and field.name not in fixed:
                self._known.append(field.name)
                if field.name in self.values:
                    fixed[field.name] = typed(self.values[field.name], field, option)
                elif field.default is dataclasses.MISSING:
                    raise TypeError(f"{self._function}() needs the argument {field.name!r}")
        return options(**fixed)

    def pop(self, name: str, default: Any = None) -> Any:
        self._known.append(name)
        return self.values.get(name, default)

    def refuse_others(self, but: Iterable[str] = ()) -> None:
        self._known += but
        if others := [name for name in self.values if name not in self._known]:
            raise unexpected_argument(self._function, others[0], self._known)
