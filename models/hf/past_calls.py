"""Tool calls and their results in a prompt, for the templates that cannot take them as they are."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ...common.errors import UserError
from . import deepseek
from .chat_template import ChatTemplate

_MISTRAL_OPENER, _MISTRAL_ID_LENGTH = "[TOOL_CALLS]", 9


class _Spelling(NamedTuple):
    """Calls as JSON objects with `name` and `arguments`: each between markers, or with no closer all in one list."""

    opener: str
    closer: str = ""
    padding: str = ""
    result_role: str = "tool"

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        bodies = [json.dumps(body, ensure_ascii=False) for body in (calls if self.closer else [calls])]
        closer = self.closer and self.padding + self.closer
        return self.padding.join(self.opener + self.padding + body + closer for body in bodies)


_SPELLINGS = (
    _Spelling("<|tool_call|>", result_role="tool_response"),  # Granite's.
    _Spelling(_MISTRAL_OPENER, padding=" "),
    _Spelling("<tool_call>", "</tool_call>", "\n"),
)


class PastCalls:
    """Granite's template lists tools but drops calls, and Mistral's takes only ids of nine letters and digits.

    DeepSeek's lists no tools and takes arguments as text. Its first ones drop the calls of a message that has content,
    and leave a single call open. That of gpt-oss takes one call in a message, after one text, and
    fails on a tool with no description, or with a choice whose default is no text.
    """

    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        places = (*template.sources.values(), added_tokens) if template.mentions("tools") else ()
        self._spelling = next((form for place in places for form in _SPELLINGS if form.opener in place), None)
        self._template_writes = template.mentions("tool_calls")
        self.can_write = self._template_writes or self._spelling is not None
        source = "".join(template.sources.values())
        self._deepseek, self._fenced = (
            deepseek.CALLS in source and not template.mentions("tools"),
            deepseek.FENCE in source,
        )
        self._drops_calls = self._deepseek and "'assistant' and message['content'] is none" in source
        self._harmony = "<|call|>" in source and "tool_calls[0]" in source

    def with_tools(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any]) -> Sequence[Mapping[str, Any]]:
        """`tools` are from `read_tool`."""
        if not (self._deepseek and tools):
            return messages
        first, *others = (
            messages if messages and messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
        )
        return [
            {**first, "content": f"{first['content']}\n\n{deepseek.describe_tools(tools, self._fenced)}".lstrip()},
            *others,
        ]

    def fit_tool(self, tool: Any) -> Any:
        """`tool` is from `read_tool`."""
        match tool:
            case {"function": {"name": _} as function} if self._harmony:
                return {**tool, "function": {"description": "", **function} | _with_text_defaults(function)}
        return tool

    def fit(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """`message` is from `read_message`."""
        fitted = dict(message)
        calls = fitted.pop("tool_calls", ())
        if "tool_call_id" in fitted:
            fitted["tool_call_id"] = self._id(fitted["tool_call_id"])
        if len(calls) > 1 and self._harmony:
            raise UserError("there are several tool_calls, but this model's chat template writes one; part the message")
        if calls and self._harmony and fitted["content"] and "thinking" in fitted:
            fitted["content"] = f"{fitted.pop('thinking')}\n\n{fitted['content']}"
        if calls and self._drops_calls:
            functions = (self._with_id(call)["function"] for call in calls)
            fitted["content"] += deepseek.write_calls([(x["name"], x["arguments"]) for x in functions], self._fenced)
        elif calls and self._template_writes:
            fitted["tool_calls"] = [self._with_id(call) for call in calls]
        elif calls and self._spelling:
            fitted["content"] += self._spelling.write([call["function"] for call in calls])
        elif calls:
            raise UserError(
                "there are tool_calls, which this model's chat template does not write; put them in content"
            )
        elif fitted["role"] == "tool" and self._spelling and not self._template_writes:
            fitted["role"] = self._spelling.result_role
        return fitted

    def _with_id(self, call: Mapping[str, Any]) -> dict[str, Any]:
        identity = self._id(call.get("id") or "")
        function = call["function"]
        if self._deepseek:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return ({"id": identity} if identity else {}) | {"type": "function", "function": function}

    def _id(self, given: Any) -> Any:
        if not self._spelling or self._spelling.opener != _MISTRAL_OPENER or len(str(given)) == _MISTRAL_ID_LENGTH:
            return given
        return hashlib.sha256(ascii(given).strip("'").encode()).hexdigest()[:_MISTRAL_ID_LENGTH]


def _with_text_defaults(function: Mapping[str, Any]) -> dict[str, Any]:
    """Its `parameters`, if it has any, with the default of each choice as text."""

    def fitted(schema: Any) -> Any:
        match schema:
            case {"default": str()}:
                return schema
            case {"default": default} if schema.get("enum") or schema.get("oneOf"):
                return {**schema, "default": json.dumps(default, ensure_ascii=False)}
        return schema

    match function:
        case {"parameters": {"properties": dict(properties)} as parameters}:
            return {"parameters": {**parameters, "properties": {name: fitted(x) for name, x in properties.items()}}}
    return {}
