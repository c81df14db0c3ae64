"""An option is declared once, as a field of a dataclass. Its flag, YAML key and Python argument take the field's name.

The field's type says how the flag is parsed, and `cli/options.py` makes the flag.
"""

import dataclasses
import json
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


def from_words(value: Any, field: dataclasses.Field, option: Option) -> Any:
    """A Python caller may write a size or a switch as its flag takes it."""
    if not isinstance(value, str):
        return value
    if field.type == bool | None:
        return SWITCH_WORDS.get(value, value)
    return parse_size(value) if option.size else value


def template_variables(text: str | None, flag: str) -> dict[str, Any]:
    """A chat template's, from the value of a flag."""
    try:
        variables = json.loads(text or "{}")
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        raise UserError(f"""--{flag} must be a JSON object, such as '{{"enable_thinking": false}}'""")
    return variables
