"""From OpenAI's messages to the text of a prompt."""

import json
from collections.abc import Sequence
from typing import Any

from ...models.tokenizer import Tokenizer
from ...paging.errors import UserError
from .protocol import ChatMessage, Conversation, PastCall, Tool
from .tool_calls import ToolFormat

_ROLES = ("system", "developer", "user", "assistant", "tool")


def render(request: Conversation, tools: Sequence[Tool], tokenizer: Tokenizer, form: ToolFormat | None) -> str:
    if not request.messages:
        raise UserError("messages is missing or empty; give at least one")
    if request.continue_final_message and request.add_generation_prompt:
        raise UserError("continue_final_message and add_generation_prompt exclude each other; set one")
    source = "".join(tokenizer.template.sources.values()) if tokenizer.template else ""
    if tools and form is None:
        raise UserError("This model's chat template has no tool calls in a known format; leave tools out")
    if request.documents and "documents" not in source:
        raise UserError("This model's chat template takes no documents; put them in a message")
    messages = [_message(message, form, source) for message in request.messages]
    given = {"tools": [_describe(tool) for tool in tools], "documents": request.documents}
    text = tokenizer.render_chat(
        messages,
        add_generation_prompt=request.add_generation_prompt is not False and not request.continue_final_message,
        variables=request.chat_template_kwargs | {name: value for name, value in given.items() if value},
    )
    return _reopen(text, messages[-1]["content"]) if request.continue_final_message else text


def _describe(tool: Tool) -> dict[str, Any]:
    function = tool.function
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _message(message: ChatMessage, form: ToolFormat | None, template: str) -> dict[str, Any]:
    if message.role not in _ROLES and not (message.role.isidentifier() and f"'{message.role}'" in template):
        raise UserError(f"A message has the role {message.role!r}; use {', '.join(_ROLES)}")
    if message.audio or message.function_call:
        raise UserError("A message has audio or function_call, which are not supported; use text and tool_calls")
    result: dict[str, Any] = {"role": "system" if message.role == "developer" else message.role}
    result["content"] = _text(message)
    if message.name:
        result["name"] = message.name
    if reasoning := message.reasoning or message.reasoning_content:
        result["reasoning"] = result["reasoning_content"] = reasoning
    prompt_id = form.prompt_id if form else str
    if message.tool_call_id is not None:
        result["tool_call_id"] = prompt_id(message.tool_call_id)
    calls = message.tool_calls or []
    if "tool_calls" in template:
        if calls:
            result["tool_calls"] = [
                {"id": prompt_id(call.id), "type": "function", "function": _function(call)} for call in calls
            ]
    elif calls:  # Granite's template would drop them.
        if form is None:
            raise UserError("This model's chat template has no tool calls; leave tool_calls out of the messages")
        result["content"] += form.write([_function(call) for call in calls])
    elif form and message.role == "tool":
        result["role"] = form.result_role
    return result


def _text(message: ChatMessage) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    texts = []
    for part in message.content:
        text = {"text": part.text, "refusal": part.refusal}.get(part.type)
        if text is None:
            raise UserError(f"A message has a part of type {part.type!r} with no text, but only text is supported")
        texts.append(text)
    return "\n".join(texts)


def _function(call: PastCall) -> dict[str, Any]:
    """Templates take the arguments as an object."""
    name, arguments = call.function.name, call.function.arguments or {}
    try:
        return {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
    except (ValueError, RecursionError) as error:
        raise UserError(f"The arguments of a past call of {name} are not JSON: {error}") from error


def _reopen(text: str, content: str) -> str:
    """Cuts off what ends the last message, whose white space the template may have trimmed."""
    start = text.rfind(content.strip())
    if not content.strip() or start < 0:
        raise UserError("continue_final_message needs a last message with text that the chat template keeps")
    return text[:start] + (content.lstrip() if text.startswith(content.lstrip(), start) else content.strip())
