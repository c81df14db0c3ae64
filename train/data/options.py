"""How a data file becomes examples."""

import dataclasses
import json
from typing import Any

from ...common.errors import UserError
from .rows import column_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Each is the flag of its name. A column left at None is recognised by its usual names."""

    max_length: int = 512
    packing: bool = True
    raw: bool = False
    messages_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    text_column: str | None = None
    context_columns: str | None = None  # Names between commas.
    message_keys: str | None = None  # KEY:MEANING between commas.
    system_prompt: str | None = None
    chat_template_kwargs: str | None = None  # A JSON object.
    data_encoding: str | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise UserError(f"--max_length is {self.max_length}, but must be at least 2")
        if sum(map(bool, (self.messages_column, self.prompt_column or self.completion_column, self.text_column))) > 1:
            raise UserError("Give only one of --messages_column, --text_column, and the prompt and completion columns")
        if self.raw and self.system_prompt:
            raise UserError("--system_prompt needs the chat template; leave out --raw")
        try:
            "".encode(self.data_encoding or "utf-8")
        except LookupError as error:
            raise UserError(f"--data_encoding={self.data_encoding} is unknown; use a name such as cp1252") from error
        self.template_variables()
        self.renamed_keys()

    def context_names(self) -> list[str] | None:
        return None if self.context_columns is None else _items(self.context_columns)

    def renamed_keys(self) -> dict[str, str]:
        pairs = [_items(item, ":") for item in _items(self.message_keys or "")]
        if any(len(pair) != 2 for pair in pairs):
            raise UserError("--message_keys takes KEY:MEANING between commas, such as thought:reasoning,keep:loss")
        return {pair[0]: pair[1] for pair in pairs}

    def template_variables(self) -> dict[str, Any]:
        try:
            variables = json.loads(self.chat_template_kwargs or "{}")
        except ValueError:
            variables = None
        if not isinstance(variables, dict):
            raise UserError("""--chat_template_kwargs must be a JSON object, such as '{"enable_thinking": false}'""")
        return variables


def _items(text: str, separator: str = ",") -> list[str]:
    return [column_key(item) for item in text.split(separator) if item.strip()]
