"""Messages in OpenAI's or ShareGPT's spelling, as data files have them. `models.hf.conversation` reads the result."""

import ast
import json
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
            return json.loads(json.dumps(ast.literal_eval(value)))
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
