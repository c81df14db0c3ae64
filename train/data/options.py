"""How a data file becomes examples."""

import dataclasses
import functools
from typing import Any

from ...common.errors import UserError
from ...common.options import DATA, template_variables
from .rows import column_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """A column left at None is recognised by its usual names."""

    max_length: int = DATA.option(512, "The tokens in a sequence. Longer rows are cut.")
    packing: bool = DATA.option(True, "Put several examples in one sequence. They do not see each other.")
    raw: bool = DATA.option(False, "Join each prompt and completion as they are, with no chat template.")
    messages_column: str | None = DATA.option(None, "The conversation's column. Default: messages or conversations.")
    prompt_column: str | None = DATA.option(None, "The prompt's column. Default: prompt, instruction or input.")
    completion_column: str | None = DATA.option(None, "The answer's column. Default: completion, output or response.")
    text_column: str | None = DATA.option(None, "The column of plain text, all of which is trained. Default: text.")
    chosen_column: str | None = DATA.option(None, "The column of a pair's better answer. Default: chosen.")
    rejected_column: str | None = DATA.option(None, "The column of a pair's worse answer. Default: rejected.")
    context_columns: str | None = DATA.option(None, "Columns that follow the prompt. Default: input,context.")
    message_keys: str | None = DATA.option(None, "Other names for a message's keys, as in thought:reasoning,keep:loss.")
    row_marks: bool = DATA.option(True, "Leave out a row whose label, weight, loss or train column is false.")
    system_prompt: str | None = DATA.option(None, "The system message of rows that have none.")
    chat_template_kwargs: str | None = DATA.option(
        None, """Variables for the chat template, such as '{"enable_thinking": false}'."""
    )
    data_encoding: str | None = DATA.option(
        None, "The files' encoding, such as cp1252. Default: UTF-8, or what a byte-order mark says."
    )
    skip_bad_rows: bool = DATA.option(False, "Count bad rows and leave them out, instead of stopping.")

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
        _ = self.template_variables, self.renamed_keys  # Reading them checks them.

    @functools.cached_property
    def context_names(self) -> list[str] | None:
        return None if self.context_columns is None else _items(self.context_columns)

    @functools.cached_property
    def renamed_keys(self) -> dict[str, str]:
        pairs = [_items(item, ":") for item in _items(self.message_keys or "")]
        if any(len(pair) != 2 for pair in pairs):
            raise UserError("--message_keys takes KEY:MEANING between commas, such as thought:reasoning,keep:loss")
        return {pair[0]: pair[1] for pair in pairs}

    @functools.cached_property
    def template_variables(self) -> dict[str, Any]:
        return template_variables(self.chat_template_kwargs, "chat_template_kwargs")


def _items(text: str, separator: str = ",") -> list[str]:
    return [column_key(item) for item in text.split(separator) if item.strip()]
