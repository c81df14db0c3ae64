"""DeepSeek's tokens for tool calls. Its templates write past calls, but leave it to the caller to list the tools."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

CALLS, CALLS_END, CALL, CALL_END, SEPARATOR = (
    f"<\uff5ctool\u2581{name.replace(' ', '\u2581')}\uff5c>"
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
FENCE = "```json"
_THINK, _END_THINK = "<think>", "</think>"


def describe_tools(tools: Sequence[Mapping[str, Any]], fenced: bool) -> str:
    """For the end of the system prompt, under the headings that DeepSeek documents for V3.1."""
    entries = (
        f"### {each['name']}\nDescription: {each.get('description', '')}\n\n"
        f"Parameters: {json.dumps(each.get('parameters', {}), ensure_ascii=False)}"
        for each in (tool["function"] for tool in tools)
    )
    advice = "To call a tool, write its name and its arguments as JSON in this form:"
    return "\n\n".join(["## Tools", *entries, f"{advice}\n{write_calls([('name', 'arguments')], fenced)}"])


def rest_of_thought(prompt: str, message: Mapping[str, Any]) -> str:
    """Of the answer `message`, if `prompt` has opened one. The templates leave it out of every finished turn."""
    if not prompt.rstrip().endswith(_THINK):
        return ""
    inline = message["content"].rpartition(_END_THINK)[0].strip().removeprefix(_THINK)
    thought = message.get("reasoning", inline).strip()
    if not prompt.endswith("\n"):
        return thought + _END_THINK
    # R1 sets it apart with newlines. Those after an inline one are still in the content.
    return f"{thought}\n{_END_THINK}" + "\n\n" * (_END_THINK not in message["content"])


def write_calls(calls: Sequence[tuple[str, str]], fenced: bool) -> str:
    """Each is a name, and its arguments as text."""
    form = f"function{SEPARATOR}{{}}\n{FENCE}\n{{}}\n```" if fenced else f"{{}}{SEPARATOR}{{}}"
    return CALLS + ("\n" * fenced).join(CALL + form.format(*call) + CALL_END for call in calls) + CALLS_END
