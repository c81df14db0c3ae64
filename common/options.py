"""An option is declared once, as a field of a dataclass. Its flag, YAML key and Python argument take the field's name.

The field's type says how the flag is parsed, and `cli/options.py` makes the flag.
"""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from .errors import UserError
from .sizes import parse_size

SWITCH_WORDS = {"on": True, "off": False, "auto": None}  # For a bool that may be left to the program.


class Option(NamedTuple):
    group: str
    help: str
    choices: Sequence[str] = ()
    size: bool = False  # Bytes, which a user may write as 24GiB.
    repeated: bool = False  # The flag is given once for each value. Other lists have commas.
    least: float | None = None  # Bounds of the flag. The dataclass checks whatever Python callers must keep to.
    most: float | None = None


class Group(str):
    """A heading in `--help`."""

    def option(self, default: Any, help: str, **form: Any) -> Any:
        """A field. `form` is the rest of its `Option`."""
        return dataclasses.field(default=default, metadata={Option: Option(self, help, **form)})


MODEL, MEMORY, DEVICES = Group("Model"), Group("Memory and paging"), Group("Several devices and hosts")
ENGINE, SERVER = Group("Batches and the KV cache"), Group("Server")
DATA, LORA, TRAINING, RUN = Group("Data"), Group("LoRA"), Group("Training"), Group("Checkpoints and evaluation")
BLOCKS = Group("Tuning blocks")


def declared(options: Any) -> list[tuple[dataclasses.Field, Option]]:
    """The options of a dataclass."""
    return [(field, field.metadata[Option]) for field in dataclasses.fields(options) if Option in field.metadata]


def typed(value: Any, field: Any, option: Option) -> Any:
    """A Python caller's value, which may also be written as the flag takes it."""
    import numpy as np  # Commands parse their flags without either.
    import pydantic

    value = value.name if isinstance(value, np.dtype) else _as_text(value)
    if option.repeated:
        return value
    if isinstance(value, str) and field.type == bool | None:
        value = SWITCH_WORDS.get(value, value)
    elif option.size and isinstance(value, str | float):
        value = parse_size(value) if isinstance(value, str) else value // 1
    elif isinstance(value, str) and "tuple" in str(field.type):
        value = [word.strip() for word in value.split(",") if word.strip()]
    try:
        return pydantic.TypeAdapter(field.type).validate_python(
            list(map(_as_text, value)) if isinstance(value, list) else value
        )
    except pydantic.ValidationError as error:
        raise UserError(f"{field.name} is {value!r:.60}: {error.errors()[0]['msg'].lower()}") from error


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def template_variables(text: str | None, flag: str) -> dict[str, Any]:
    """A chat template's, from the value of a flag."""
    try:
        variables = json.loads(text or "{}")
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        raise UserError(f"""--{flag} must be a JSON object, such as '{{"enable_thinking": false}}'""")
    return variables
