"""Messages and tools as callers write them, brought into the one form that chat templates are given."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ...common.errors import UserError

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in which they read.
UNSUPPORTED_KEYS = ("audio", "function_call")


def read_message(value: Any) -> dict[str, Any]:
    """With text as its content, objects as its calls' arguments, and no key that is null. Other keys are kept."""
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        raise UserError("an object with a role and content is needed")
    message = {key: item for key, item in value.items() if item is not None}
    if any(message.get(key) for key in UNSUPPORTED_KEYS):
        raise UserError("audio and function_call are not supported; use text and tool_calls")
    message["role"] = "system" if message["role"] == "developer" else message["role"]
    message["content"] = read_content(message.get("content"), message["role"])
    thoughts = [message.pop(key) for key in REASONING_KEYS if isinstance(message.get(key), str)]
    if reasoning := next(filter(None, thoughts), None):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise UserError("tool_calls must be a list")
        message["tool_calls"] = [read_call(call) for call in calls]
    return message


def read_content(content: Any, role: str) -> str:
    """Text parts are joined by line breaks. A tool's result may be any JSON."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content):
        return "\n".join(map(_part_text, content))
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return "" if content is None else as_text(content, "content")


def _part_text(part: Mapping[str, Any]) -> str:
    if part["type"] not in ("text", "refusal"):
        raise UserError(f"a part has the type {part['type']!r}, but only text is supported; remove it")
    return as_text(part.get(part["type"]), "a part's text")


def as_text(value: Any, name: str) -> str:
    """An answer such as 42 or true is often stored without quotes."""
    if isinstance(value, bool | int) or (isinstance(value, float) and value == value):  # pandas writes NaN for null.
        return json.dumps(value)
    if not isinstance(value, str):
        raise UserError(f"{name} must be text, but is {json.dumps(value, default=str)[:40]}")
    return value


def from_json(value: Any, name: str) -> Any:
    """What text holds as JSON. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is text that is not valid JSON ({error}); repair it") from error


def read_call(call: Any, parse: Callable[[Any, str], Any] = from_json) -> dict[str, Any]:
    """OpenAI's arguments are text, but templates want the object that `parse` finds in it."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UserError("a tool call has no function name")
    arguments = parse(function.get("arguments") or {}, "a tool call's arguments")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tool(tool: Any) -> Any:
    """A function in OpenAI's wrapping and order of keys. `strict` is for the server, not for the model."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        return tool
    ordered = dict.fromkeys(("name", "description", "parameters")) | dict(function)
    kept = {key: value for key, value in ordered.items() if value is not None and key not in ("type", "strict")}
    return {"type": "function", "function": kept}
