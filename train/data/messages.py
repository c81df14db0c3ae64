"""Messages in OpenAI's or ShareGPT's spelling, as data files have them. `models.hf.conversation` reads the result."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from ...common.errors import UserError
from ...models.hf.messages import read_call, read_content
from .rows import column_key, listed

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation"), "tool"),
}
# A quoted string, or the gap between two dicts, where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")
_PRINTED_MESSAGES = re.compile(r"\s*\[\{'(role|content|from|value)': ")


def read_messages(value: Any, column: str) -> list[dict[str, Any]]:
    value = structured(value, column)
    if not isinstance(value, list):
        raise UserError(f"{column} must be a list of messages")
    messages = []
    for number, message in enumerate(value, 1):
        try:
            messages.append(_read_message(message))
        except UserError as error:
            raise UserError(f"in message {number}, {error}") from error
    return messages


def is_message(value: Any) -> bool:
    keys = set(map(column_key, value)) if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def messages_in(text: str, name: str) -> list[dict[str, Any]] | None:
    """Those that a cell holds as a list, or as one without its list. None if it is other text."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        parsed = structured(text, name)
    except UserError as error:
        if _PRINTED_MESSAGES.match(text):
            raise UserError(
                f"{name} holds messages that cannot be read back; save the rows as JSON or Parquet"
            ) from error
        return None
    parsed = [parsed] if isinstance(parsed, dict) else parsed
    return parsed if isinstance(parsed, list) and parsed and all(map(is_message, parsed)) else None


def role_of(message: Mapping[str, Any]) -> str | None:
    """None if it is not a known one."""
    values = by_key(message)
    return _ROLES.get(column_key(str(values.get("role") or values.get("from", ""))))


def by_key(value: Mapping[str, Any]) -> dict[str, Any]:
    """With `column_key` names, and without what is null."""
    values = {column_key(key): item for key, item in value.items() if item is not None}
    if len(values) < sum(item is not None for item in value.values()):
        raise UserError(f"two of the keys {listed(value)} differ only in letter case or space; remove one")
    return values


def structured(value: Any, name: str) -> Any:
    """A list or object may come as text: JSON, or what pandas writes into a CSV cell."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        try:
            return json.loads(json.dumps(ast.literal_eval(_STRING_OR_GAP.sub(lambda x: x[1] or ",", value))))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(f"{name} is text that is not valid JSON ({error}); repair it") from error


def _read_message(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError("an object with a role and content is needed")
    message = by_key(value)
    spelt = column_key(str(message.pop("role", None) or message.pop("from", "")))
    role = _ROLES.get(spelt, spelt)
    content = message.pop("content" if "content" in message else "value", None)
    if spelt == "function_call":
        message["tool_calls"], content = content, None
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = structured(calls, "tool_calls")
        message["tool_calls"] = [
            read_call(call, structured) for call in (calls if isinstance(calls, list) else [calls])
        ]
    elif content is None:
        raise UserError(f"content is missing or null; the keys are {listed(value)}")
    if "tool_responses" in message:
        raise UserError("tool_responses would be trained as part of the answer; give each as a message of role tool")
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"weight is {message['weight']!r}, but must be 0 or 1")
    return {"role": role, "content": read_content(content, role), **message}
