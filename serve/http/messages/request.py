"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`, and the chat request that they mean."""

# ruff: noqa: RUF012 (pydantic copies a default for each request)

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ... import request_limits as limits
from ...text.lark import Schema
from ..blocks import as_messages, past_call
from ..chat import chat_prompt, prepare_chat, up_to_the_limit
from ..encoding import to_json
from ..errors import ApiError, unsupported
from ..order import Order
from ..protocol import Body, ChatRequest, Echoed, FunctionName, Items, Stops, TranslatedRequest
from ..reader import Reader
from .reply import MessageStyle

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Part(Echoed):
    type: str
    text: str = ""
    tool_name: str = ""  # Of a `tool_reference`.


class ContentBlock(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Any = None  # Of a tool's result. Other blocks have other things here, and are refused by their type.
    is_error: bool | None = None


class Turn(Echoed):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]


class ClientTool(Body):
    type: str = "custom"
    name: FunctionName | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool = False
    defer_loading: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(TranslatedRequest):
    foreign = frozenset({"compaction", "container", "mcp_servers", "response_format", "stop", "thread"})

    messages: Annotated[list[Turn], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
    system: str | Items[Part] = ""
    tools: Annotated[list[ClientTool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The earlier place of `output_config.format`.
    stop_sequences: Stops = []


class MessagesRequest(CountRequest):
    max_tokens: Annotated[int, Field(ge=0)]


def prepare_message(reader: Reader, request: MessagesRequest) -> Order:
    chat = _as_chat(reader, request, max_tokens=request.max_tokens)
    return up_to_the_limit(reader, prepare_chat(reader, chat, MessageStyle))


def count_tokens(reader: Reader, request: CountRequest) -> bytes:
    text = chat_prompt(reader, _as_chat(reader, request))
    count = len(reader.dialect(request.model).tokenizer.encode(text, add_special_tokens=False))
    limits.check_count("tokens", count, limits.MAX_TOKENS)
    return to_json({"input_tokens": count})


def _as_chat(reader: Reader, request: CountRequest, **more: Any) -> ChatRequest:
    system = _text(request.system, "system")
    blocks = [{"role": "system", "content": system}] * bool(system)
    unseen = {tool.name: tool for tool in request.tools if tool.defer_loading}
    for index, turn in enumerate(request.messages):
        blocks += _blocks(turn, f"messages.{index}", unseen)
    messages, choice = as_messages(blocks), request.tool_choice
    if choice.type == "tool" and choice.name is None:
        raise ApiError(400, "tool_choice has the type tool, but no name; add it", "tool_choice.name")
    # The vendor's models think only when asked, and its clients take the first block for the text.
    thinks = (
        request.thinking.type != "disabled" if request.thinking else reader.template_defaults.get("enable_thinking")
    )
    form = request.output_config.format or request.output_format
    return request.as_chat(
        {"enable_thinking": bool(thinks)},
        messages=messages,
        continue_final_message=request.messages[-1].role == "assistant",
        tools=[_tool(tool, f"tools.{index}") for index, tool in enumerate(request.tools)],
        tool_choice=_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=request.output_config.effort,
        response_format=form and {"type": "json_schema", "json_schema": {"schema": form.definition}},
        stop=request.stop_sequences,
        **more,
    )


def _blocks(turn: Turn, where: str, unseen: dict[str | None, ClientTool]) -> Iterator[dict[str, Any]]:
    if isinstance(turn.content, str) or not turn.content:
        yield {"role": turn.role, "content": turn.content or ""}
        return
    for index, block in enumerate(turn.content):
        match block.type, turn.role:
            case "text", _:
                yield {"role": turn.role, "content": block.text}
            case "thinking" | "redacted_thinking", "assistant":  # Only its vendor can read the second.
                yield {"role": "assistant", "reasoning": block.thinking}
            case "tool_use", "assistant":
                yield past_call(block.id, block.name, block.input)
            case "tool_result", "user":
                place = f"{where}.content.{index}.content"
                parts = _Result.checked({"content": block.content}, f"{where}.content.{index}").content
                parts = parts if isinstance(parts, str) else [_spelt_out(part, unseen) for part in parts]
                text = "Error: " * bool(block.is_error) + _text(parts, place)  # No template has a place for the flag.
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
            case _:
                raise unsupported(f"{where}.content.{index}", f"a {turn.role}'s block of the type", block.type)


class _Result(Body):
    content: str | Items[Part] = ""


def _spelt_out(part: Part, unseen: dict[str | None, ClientTool]) -> Part:
    """A deferred tool is defined where a result first names it, so the start of the prompt stays in the cache."""
    if part.type != "tool_reference":
        return part
    shown: dict[str, Any] = {"name": part.tool_name}
    if tool := unseen.pop(part.tool_name, None):
        shown |= {"description": tool.description or "", "parameters": tool.input_schema or {}}
    return Part(type="text", text=f"This tool can now be called: {json.dumps(shown, ensure_ascii=False)}")


def _text(parts: str | list[Part], where: str) -> str:
    if isinstance(parts, str):
        return parts
    for index, part in enumerate(parts):
        if part.type != "text":
            raise unsupported(f"{where}.{index}", "a block of the type", part.type)
    return "\n\n".join(part.text for part in parts)


def _tool(tool: ClientTool, where: str) -> dict[str, Any]:
    if tool.type != "custom":
        raise unsupported(where, "a built-in tool of the type", tool.type)
    if tool.name is None:
        raise ApiError(400, f"{where} has no name; add it", f"{where}.name")
    function = tool.model_dump(include={"name", "description", "strict"}) | {"parameters": tool.input_schema}
    return {"function": function, "deferred": tool.defer_loading}
