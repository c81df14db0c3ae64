"""The ways in which a row's columns hold an example."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...common.errors import UserError
from ...models.hf.messages import as_text
from .messages import by_key, read_messages, structured
from .options import DataOptions
from .rows import column_key, listed

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "input")
_COMPLETIONS = ("completion", "output", "response")


class Chat(NamedTuple):
    """For the chat template. Loss falls on the assistant's messages, except those with `weight` 0."""

    messages: list[dict[str, Any]]
    variables: dict[str, Any]  # The template's others, such as `tools`.


class Text(NamedTuple):
    """For no template. Loss falls on `completion`."""

    prompt: str
    completion: str


class RowLayout(NamedTuple):
    """The columns to read. Either `messages`, `text`, `prompt` and `completion`, or the last two are set."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    chosen: str | None = None
    rejected: str | None = None


class Cells(dict[str, Any]):
    """A row by `column_key`, which remembers what has been read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self._taken: set[str] = set()

    def take(self, key: str, default: Any = None) -> Any:
        self._taken.add(key)
        return self.get(key, default)

    def unread(self) -> list[str]:
        """Those that hold something."""
        return [key for key, value in self.items() if key not in self._taken and value not in ("", [], {})]


def find_column(columns: Collection[str], named: str | None, usual: Iterable[str]) -> str | None:
    return next((key for key in ([column_key(named)] if named else usual) if key in columns), None)


def find_layout(columns: Collection[str], options: DataOptions) -> RowLayout | None:
    """A preference pair comes last, as its rows often hold a conversation too."""
    return _example_layout(columns, options) or pair_layout(columns, options)


def pair_layout(columns: Collection[str], options: DataOptions) -> RowLayout | None:
    chosen = find_column(columns, options.chosen_column, ["chosen"])
    rejected = find_column(columns, options.rejected_column, ["rejected"])
    return RowLayout(chosen=chosen, rejected=rejected) if chosen and rejected else None


def _example_layout(columns: Collection[str], options: DataOptions) -> RowLayout | None:
    find = functools.partial(find_column, columns)
    messages, text = find(options.messages_column, MESSAGES), find(options.text_column, ["text"])
    prompt, completion = find(options.prompt_column, PROMPTS), find(options.completion_column, _COMPLETIONS)
    names_pair = options.prompt_column or options.completion_column
    if options.text_column:
        return RowLayout(text=text) if text else None
    if options.messages_column or (messages and not names_pair):
        return RowLayout(messages=messages) if messages else None
    if prompt and completion:
        return RowLayout(prompt=prompt, completion=completion)
    # Half a pair beside `text` is a row with a hole, not plain text.
    return RowLayout(text=text) if text and not (names_pair or prompt or completion) else None


def unknown_columns(columns: Iterable[str], options: DataOptions) -> str:
    """The error for columns that have no layout."""
    columns = list(columns)
    flags = {f"{field}_column": getattr(options, f"{field}_column") for field in RowLayout._fields}
    for flag, name in flags.items():
        if name and column_key(name) not in map(column_key, columns):
            return f"there is no {name!r} for --{flag}; the columns are {listed(columns)}"
    if pair := pair_layout(set(map(column_key, columns)), options):
        return f"the row is a preference pair; add --objective=dpo, or --completion_column={pair.chosen} for that alone"
    return (
        f"the columns ({listed(columns)}) are not messages, conversations, prompt and completion, instruction and "
        "output, chosen and rejected, or text; name them with --prompt_column and --completion_column, "
        "--messages_column, --text_column, or --chosen_column and --rejected_column"
    )


def find_cells(value: Any, options: DataOptions) -> tuple[Cells, RowLayout]:
    if isinstance(value, list):
        value = {options.messages_column or "messages": value}
    if not isinstance(value, dict):
        raise UserError("a row must be a JSON object")
    row = Cells(by_key(value))
    if layout := _example_layout(row, options):
        return row, layout
    if nullable := _example_layout(set(map(column_key, value)), options):
        raise UserError(f"{next(key for key in nullable if key and key not in row)} is null; fill it in")
    raise UserError(unknown_columns(value, options))


def read_example(row: Cells, layout: RowLayout, options: DataOptions, context: Sequence[str]) -> Chat | Text:
    """The columns in `context` follow the prompt, or a conversation's first user message."""
    if layout.text:
        return Text("", _filled(row, layout.text))
    if layout.messages:
        return _chat(_messages(row, layout.messages, context), row, options)
    assert layout.prompt and layout.completion
    if options.raw and not isinstance(row[layout.prompt], list):
        return Text(_prompt(row, layout.prompt, context), _filled(row, layout.completion))
    return _chat(_pair(row, layout.prompt, layout.completion, context), row, options)


def _filled(row: Cells, key: str) -> str:
    text = as_text(row.take(key), key)
    if not text.strip():
        raise UserError(f"{key} is empty; fill it in")
    return text


def _passages(row: Cells, keys: Iterable[str]) -> list[str]:
    return [text for key in keys if (text := as_text(row.take(key, ""), key)).strip()]


def _prompt(row: Cells, key: str, context: Sequence[str]) -> str:
    if not (parts := _passages(row, [key, *context])):
        raise UserError(f"{key} is empty; fill it in")
    return "\n\n".join(parts)


def _messages(row: Cells, key: str, context: Sequence[str] = ()) -> list[dict[str, Any]]:
    messages = read_messages(row.take(key), key)
    if first := next((message for message in messages if message["role"] == "user"), None):
        first["content"] = "\n\n".join([first["content"], *_passages(row, context)])
    return messages


def _pair(row: Cells, prompt: str, completion: str, context: Sequence[str]) -> list[dict[str, Any]]:
    """Either side is text or, as in TRL, a list of messages."""
    if isinstance(row[prompt], list):
        before = [message | {"weight": 0} for message in _messages(row, prompt, context)]
    else:
        before = [*_history(row), {"role": "user", "content": _prompt(row, prompt, context)}]
    if isinstance(row[completion], list):
        return before + _messages(row, completion)
    return [*before, {"role": "assistant", "content": _filled(row, completion)}]


def _history(row: Cells) -> list[dict[str, Any]]:
    """LLaMA-Factory's earlier turns of an Alpaca row."""
    pairs = structured(row.take("history") or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("history must be a list of [prompt, answer] pairs")
    roles = "user", "assistant"
    return [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(roles, pair, strict=True)
    ]


def _chat(messages: list[dict[str, Any]], row: Cells, options: DataOptions) -> Chat:
    if options.raw:
        raise UserError("messages need the chat template; leave out --raw")
    if not any(map(is_trained, messages)):
        raise UserError("there is no assistant message to train on; add one")
    column = "system" if row.get("system") else "system_prompt"
    system = as_text(row.get(column) or options.system_prompt or "", "system")
    if system.strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] == system:
        row.take(column)
    own = structured(row.take("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(own, dict):
        raise UserError("chat_template_kwargs must be a JSON object")
    lists = {key: structured(row[key], key) for key in ("tools", "documents") if row.take(key)}
    return Chat(messages, options.template_variables | own | lists)


def is_trained(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))
