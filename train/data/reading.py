"""From a row's cells to the example that they mean, with a finding for each that is not used."""

import json
from collections.abc import Mapping
from typing import Any

from ...models.hf.chat_template import ChatTemplate
from ...models.hf.conversation import own_name
from ...models.hf.messages import REASONING_KEYS, UNSUPPORTED_KEYS
from ...models.hf.past_calls import PastCalls
from ...models.hf.tokenizer import Tokenizer
from .findings import DataFindings
from .layouts import Cells, Chat, RowLayout, Text, find_cells, is_trained, read_example
from .messages import structured
from .options import DataOptions
from .rows import column_key
from .tools import read_tools, without_null_arguments

_CONTEXT = ("input", "context")
_MARKS = ("loss", "train", "training", "label", "weight")  # False in any of these takes the loss away.
_KNOWN_KEYS = ("role", "content", "tool_calls", "tool_call_id", "weight")


class RowReader:
    def __init__(self, tokenizer: Tokenizer, options: DataOptions, findings: DataFindings) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._findings = findings
        self._tried_keys: set[tuple[str, str]] = set()  # With their message's role.

    def read(self, value: Any) -> Chat | Text | None:
        """None for a row that is marked as not to be learnt."""
        cells, layout = find_cells(value, self._options)
        self._findings.columns.update(map(column_key, value) if isinstance(value, dict) else ())
        self._respell_messages(cells, layout)
        example = read_example(cells, layout, self._options, self._context(cells, layout))
        marking = _MARKS if self._options.row_marks and not layout.text else ()
        marks = {key: _mark(key, cells[key]) for key in marking if key in cells.unread()}
        unread = [key for key in cells.unread() if marks.get(key) is None]
        self._findings.not_read("beside_text" if layout.text else "column", unread)
        if False in marks.values():
            return None
        if isinstance(example, Text) or self._tokenizer.template is None:
            return example
        chat = self._chat(example, self._tokenizer.template)
        return chat if any(map(is_trained, chat.messages)) else None

    def _respell_messages(self, cells: Cells, layout: RowLayout) -> None:
        if layout.messages:
            cells[layout.messages] = structured(cells[layout.messages], layout.messages)
        for column in layout:
            if column and not layout.text and isinstance(cells[column], list):
                cells[column] = self.respelt(cells[column], column)

    def respelt(self, messages: list[Any], column: str) -> list[Any]:
        """Each message may be JSON text, and may have the keys of `--message_keys`."""
        return [_renamed(structured(one, f"a message of {column}"), self._options.renamed_keys) for one in messages]

    def _context(self, cells: Cells, layout: RowLayout) -> list[str]:
        """The columns that follow the prompt, each made text."""
        names = self._options.context_names
        if names is None:
            # A `prompt` beside an `instruction` is that instruction, already written out with its input.
            is_written_out = layout.prompt == "prompt" and "instruction" in cells
            takes_context = layout.prompt and not is_written_out and not isinstance(cells[layout.prompt], list)
            names = _CONTEXT if takes_context else ()
        names = [name for name in names if name in cells and name not in layout]
        cells.update({name: _passage(cells[name]) for name in names})
        return names

    def _chat(self, chat: Chat, template: ChatTemplate) -> Chat:
        variables = dict(chat.variables)
        if "tools" in variables:
            variables["tools"] = read_tools(variables["tools"])
        self._findings.not_read(
            "variable", (name for name in variables if not template.mentions(own_name(template, name)))
        )
        given = [self._usable(_with_weight(message), template) for message in chat.messages]
        chat = Chat([_without_null_arguments(message, variables.get("tools")) for message in given], variables)
        if chat.messages != given:
            self._findings.remark("null")
        self._name_unread_keys(chat)
        return chat

    def _usable(self, message: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
        """Without the keys that the server would refuse, which are named instead."""
        unused = [key for key in UNSUPPORTED_KEYS if key in message]
        if "tool_calls" in message and not template.mentions("tool_calls") and self._is_spare(message, template):
            unused.append("tool_calls")
        self._findings.not_read("variable", unused)
        return {key: value for key, value in message.items() if key not in unused}

    def _is_spare(self, message: dict[str, Any], template: ChatTemplate) -> bool:
        """For a template that writes no calls, a row may have them in its content as well as in `tool_calls`."""
        names, content = [call["function"]["name"] for call in message["tool_calls"]], message["content"]
        if PastCalls(template, self._tokenizer.added).can_write:
            return all(f'"{name}"' in content for name in names)
        return not is_trained(message) or all(name in content for name in names)

    def _name_unread_keys(self, chat: Chat) -> None:
        for index, message in enumerate(chat.messages):
            for key in message:
                if not _is_known(key, message[key]) and (message["role"], key) not in self._tried_keys:
                    if not self._tokenizer.conversation(*chat).shows(index, key):
                        self._findings.not_read("key", [key])
                    self._tried_keys.add((message["role"], key))


def _is_known(key: str, value: Any) -> bool:
    is_mark = key in _MARKS and _mark(key, value) is not None
    return key in _KNOWN_KEYS or is_mark or (key in REASONING_KEYS and isinstance(value, str))


def _with_weight(message: dict[str, Any]) -> dict[str, Any]:
    is_marked = any(_mark(key, message.get(key)) is False for key in _MARKS)
    return message | {"weight": 0} if is_marked else message


def _mark(key: str, value: Any) -> bool | None:
    """Whether it says to learn, or None if it is no mark. A `label` of 0 or 1 may as well be a class."""
    words = {"true": True, "false": False} | (
        {} if key == "label" else {"1": True, "0": False, "1.0": True, "0.0": False}
    )
    return words.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def _renamed(message: Any, names: Mapping[str, str]) -> Any:
    if not names or not isinstance(message, dict):
        return message
    given = {key: value for key, value in message.items() if value is not None}
    kept = {key: value for key, value in given.items() if column_key(key) not in names}
    return kept | {names[column_key(key)]: value for key, value in given.items() if key not in kept}


def _passage(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, float) and value != value:  # pandas writes NaN for null.
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _without_null_arguments(message: dict[str, Any], tools: Any) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [without_null_arguments(call, tools) for call in message["tool_calls"]]}
