"""Messages in OpenAI's or ShareGPT's spelling, brought into the one that chat templates read."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from ...paging.errors import UserError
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


def as_text(value: Any, name: str) -> str:
    """An answer such as 42 or true is often stored without quotes."""
    if isinstance(value, bool | int) or (isinstance(value, float) and value == value):  # pandas writes NaN for null.
        return json.dumps(value)
    if not isinstance(value, str):
        raise UserError(f"{name} must be text, but is {json.dumps(value, default=str)[:40]}")
    return value


def _read_message(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError("an object with a role and content is needed")
    message = by_key(value)
    spelt = column_key(str(message.pop("role", None) or message.pop("from", "")))
    if spelt not in _ROLES:
        raise UserError(f"the role is {spelt!r}, but must be system, user, assistant or tool")
    content = message.pop("content" if "content" in message else "value", None)
    if spelt == "function_call":
        message["tool_calls"], content = content, None
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = structured(calls, "tool_calls")
        message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise UserError(f"content is missing or null; the keys are {listed(value)}")
    if "tool_responses" in message:
        raise UserError("tool_responses would be trained as part of the answer; give each as a message of role tool")
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"weight is {message['weight']!r}, but must be 0 or 1")
    return {"role": _ROLES[spelt], "content": _read_content(content, _ROLES[spelt]), **message}


def _read_content(content: Any, role: str) -> str:
    parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if parts:
        if other := next((part for part in content if part["type"] != "text"), None):
            raise UserError(f"a part has the type {other['type']!r}, but only text can be trained; remove it")
        return "\n".join(as_text(part.get("text"), "a part's text") for part in content)
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return "" if content is None else as_text(content, "content")


def _read_call(call: Any) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, but templates want the object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call has no function name")
    arguments = structured(function.get("arguments") or {}, "a tool call's arguments")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
