"""The ways in which a row's columns hold an example."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ...paging.errors import UserError
from .messages import as_text, by_key, read_messages, structured
from .options import DataOptions
from .rows import column_key, listed

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "input")
_COMPLETIONS = ("completion", "output", "response")


class Chat(NamedTuple):
    """For the chat template. Loss falls on the assistant's messages, except those with `weight` 0."""

    messages: list[dict[str, Any]]
    variables: dict[str, Any]  # The template's others, such as `tools`.


class Text(NamedTuple):
    """For no template. Loss falls on `completion`."""

    prompt: str
    completion: str


class Layout(NamedTuple):
    """The columns to read. Either `messages`, `text` or the other two are set."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None


def find_layout(columns: Collection[str], options: DataOptions) -> Layout | None:
    def find(named: str | None, usual: Iterable[str]) -> str | None:
        return next((key for key in ([column_key(named)] if named else usual) if key in columns), None)

    messages, text = find(options.messages_column, _MESSAGES), find(options.text_column, ["text"])
    prompt, completion = find(options.prompt_column, _PROMPTS), find(options.completion_column, _COMPLETIONS)
    names_pair = options.prompt_column or options.completion_column
    if options.text_column:
        return Layout(text=text) if text else None
    if options.messages_column or (messages and not names_pair):
        return Layout(messages=messages) if messages else None
    if prompt and completion:
        return Layout(prompt=prompt, completion=completion)
    # Half a pair beside `text` is a row with a hole, not plain text.
    return Layout(text=text) if text and not (names_pair or prompt or completion) else None


def unknown_columns(columns: Iterable[str], options: DataOptions) -> str:
    """The error for columns that have no layout."""
    columns = list(columns)
    flags = {f"{field}_column": getattr(options, f"{field}_column") for field in Layout._fields}
    for flag, name in flags.items():
        if name and column_key(name) not in map(column_key, columns):
            return f"there is no {name!r} for --{flag}; the columns are {listed(columns)}"
    return (
        f"the columns ({listed(columns)}) are not messages, conversations, prompt and completion, instruction and "
        "output, or text; name them with --prompt_column and --completion_column, --messages_column or --text_column"
    )


def read_example(value: Any, options: DataOptions) -> Chat | Text:
    if isinstance(value, list):
        value = {options.messages_column or "messages": value}
    if not isinstance(value, dict):
        raise UserError("a row must be a JSON object")
    row = by_key(value)
    layout = find_layout(row, options)
    if layout is None:
        if nullable := find_layout(set(map(column_key, value)), options):
            raise UserError(f"{next(key for key in nullable if key and key not in row)} is null; fill it in")
        raise UserError(unknown_columns(value, options))
    if layout.text:
        return Text("", _filled(row, layout.text))
    if layout.messages:
        return _chat(read_messages(row[layout.messages], layout.messages), row, options)
    assert layout.prompt and layout.completion
    if options.raw and not isinstance(row[layout.prompt], list):
        return Text(_prompt(row, layout.prompt), _filled(row, layout.completion))
    return _chat(_pair(row, layout.prompt, layout.completion), row, options)


def _filled(row: Mapping[str, Any], key: str) -> str:
    text = as_text(row[key], key)
    if not text.strip():
        raise UserError(f"{key} is empty; fill it in")
    return text


def _prompt(row: Mapping[str, Any], key: str) -> str:
    """Alpaca's `input` and Dolly's `context` follow the instruction."""
    names = (key, "input", "context") if key == "instruction" else (key,)
    parts = [text for name in names if (text := as_text(row.get(name, ""), name)).strip()]
    if not parts:
        raise UserError(f"{key} is empty; fill it in")
    return "\n\n".join(parts)


def _pair(row: Mapping[str, Any], prompt: str, completion: str) -> list[dict[str, Any]]:
    """Either side is text or, as in TRL, a list of messages."""
    if isinstance(row[prompt], list):
        before = [message | {"weight": 0} for message in read_messages(row[prompt], prompt)]
    else:
        before = [*_history(row), {"role": "user", "content": _prompt(row, prompt)}]
    if isinstance(row[completion], list):
        return before + read_messages(row[completion], completion)
    return [*before, {"role": "assistant", "content": _filled(row, completion)}]


def _history(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """LLaMA-Factory's earlier turns of an Alpaca row."""
    pairs = structured(row.get("history") or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("history must be a list of [prompt, answer] pairs")
    roles = "user", "assistant"
    return [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(roles, pair, strict=True)
    ]


def _chat(messages: list[dict[str, Any]], row: Mapping[str, Any], options: DataOptions) -> Chat:
    if options.raw:
        raise UserError("messages need the chat template; leave out --raw")
    if not any(map(is_trained, messages)):
        raise UserError("there is no assistant message to train on; add one")
    system = as_text(row.get("system") or row.get("system_prompt") or options.system_prompt or "", "system")
    if system.strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    own = structured(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(own, dict):
        raise UserError("chat_template_kwargs must be a JSON object")
    lists = {key: structured(row[key], key) for key in ("tools", "documents") if row.get(key)}
    return Chat(messages, options.template_variables() | own | lists)


def is_trained(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))
