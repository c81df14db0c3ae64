"""The body of `/v1/responses`, and the chat request that it means."""

# ruff: noqa: RUF012 (pydantic copies a default for each request)

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from ... import request_limits as limits
from ...text.lark import Schema
from ..blocks import as_messages, past_call, whole_arguments
from ..chat import prepare_chat, up_to_the_limit
from ..encoding import to_json
from ..errors import ApiError, unsupported
from ..order import Order
from ..protocol import Body, Echoed, FunctionName, Items, TranslatedRequest
from ..reader import Reader
from .reply import CUSTOM_ARGUMENT, Callee, ResponseStyle
from .store import Stored

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_LOGPROBS = "message.output_text.logprobs"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_ARGUMENT: {"type": "string"}}}
_CUSTOM_PARAMETERS |= {"required": [CUSTOM_ARGUMENT], "additionalProperties": False}


class Part(Echoed):
    type: str
    text: str | None = None
    refusal: str | None = None


class Item(Echoed):
    """Any item of a conversation. Other types have other things in `arguments` and `output`, and are refused."""

    type: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Items[Part] | None = None
    summary: Items[Part] | None = None
    status: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: Any = None
    input: str | None = None
    output: Any = None


class Output(Body):
    output: str | Items[Part] = ""


class Tool(Body):
    """A function, a custom tool that takes one text, or a namespace of those."""

    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    format: dict[str, Any] = {}
    tools: Items["Tool"] = []


class ToolChoice(Body):
    type: str
    namespace: FunctionName | None = None
    name: FunctionName | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items["ToolChoice"] = []


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    definition: Schema | None = Field(None, alias="schema")
    strict: bool | None = None  # A schema is always enforced.


class TextOptions(Body):
    format: TextFormat = TextFormat.model_validate({"type": "text"})


class Reasoning(Body):
    effort: str | None = None


class ResponsesRequest(TranslatedRequest):
    foreign = frozenset(
        {"background", "conversation", "max_tokens", "messages", "moderation", "prompt", "response_format"}
        | {"top_logprobs"}
    )

    input: Annotated[
        list[Item],
        Field(max_length=limits.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ] = []
    instructions: str | None = None
    previous_response_id: Annotated[str, Field(max_length=256)] | None = None
    store: bool = True
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    include: Items[str] = []
    metadata: dict[str, str] = {}


class Follows(NamedTuple):
    """The request must be read again, with this response from the store."""

    identity: str


def prepare_response(reader: Reader, request: ResponsesRequest, previous: Stored | None = None) -> Order | Follows:
    if request.previous_response_id and previous is None:
        return Follows(request.previous_response_id)
    if _LOGPROBS in request.include:
        raise unsupported("include", "the value", _LOGPROBS)
    blocks = [*_earlier(previous), *(_block(item, f"input.{index}") for index, item in enumerate(request.input))]
    if not blocks:
        raise ApiError(400, "input is missing or empty; give a text or at least one item", "input")
    offered = [found for index, tool in enumerate(request.tools) for found in _functions(tool, f"tools.{index}")]
    functions, choice = _chosen([function for function, _ in offered], request.tool_choice)
    form = request.text.format
    if (form.type == "json_schema") != (form.definition is not None):
        raise ApiError(400, "text.format needs both the type json_schema and a schema, or neither", "text.format")
    chat = request.as_chat(
        {},
        messages=as_messages(
            [{"role": "system", "content": request.instructions}] * bool(request.instructions) + blocks
        ),
        tools=[{"function": function} for function in functions],
        tool_choice=choice,
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
        response_format={
            "type": form.type,
            "json_schema": None if form.definition is None else {"schema": form.definition},
        },
        max_tokens=request.max_output_tokens,
    )
    try:
        kept = {"settings": to_json(_settings(request)), "conversation": to_json(blocks) if request.store else None}
    except ValueError as error:
        raise ApiError(400, "The request has NaN or an infinite number, which is not JSON; remove it") from error
    style = functools.partial(ResponseStyle, callees={function["name"]: callee for function, callee in offered}, **kept)
    return up_to_the_limit(reader, prepare_chat(reader, chat, style))


def _earlier(previous: Stored | None) -> list[dict[str, Any]]:
    if previous is None:
        return []
    output = json.loads(previous.response)["output"]
    return json.loads(previous.conversation) + [_block(Item.model_validate(item), "output") for item in output]


def _block(item: Item, where: str) -> dict[str, Any]:
    """For `as_messages`."""
    match item.type or ("message" if item.role else "item_reference"):
        case "message":
            if item.role is None:
                raise ApiError(400, f"{where} has no role; add it", f"{where}.role")
            role = "system" if item.role == "developer" else item.role
            return {"role": role, "content": _text(item.content, f"{where}.content")}
        case "reasoning":
            return {"role": "assistant", "reasoning": _text(item.content or item.summary, f"{where}.content")}
        case "function_call":
            arguments = item.arguments
            if item.status == "incomplete" and isinstance(arguments, str):
                with contextlib.suppress(ValueError):  # The chat endpoint says what is wrong with them.
                    arguments = whole_arguments(arguments)
            return past_call(item.call_id or "", _full_name(item.namespace, item.name), arguments)
        case "custom_tool_call":
            return past_call(item.call_id or "", _full_name(item.namespace, item.name), {CUSTOM_ARGUMENT: item.input})
        case "function_call_output" | "custom_tool_call_output":
            text = _text(Output.checked({"output": item.output}, where).output, f"{where}.output")
            return {"role": "tool", "tool_call_id": item.call_id, "content": text}
        case "item_reference":
            message = f"{where} is an item_reference, which is not supported; send the item, as with store set to false"
            raise ApiError(400, message, where, "unsupported_value")
        case kind:
            raise unsupported(where, "an item of the type", kind)


def _text(parts: str | list[Part] | None, where: str) -> str:
    if isinstance(parts, str | None):
        return parts or ""
    for index, part in enumerate(parts):
        if part.type not in _TEXT_PARTS:
            raise unsupported(f"{where}.{index}", "a part of the type", part.type)
    return "\n".join(part.text or part.refusal or "" for part in parts)


def _functions(tool: Tool, where: str, namespace: Tool | None = None) -> Iterator[tuple[dict[str, Any], Callee]]:
    """As the chat endpoint takes them, each with the tool that its calls are of."""
    if tool.type not in ("function", "custom", *["namespace"] * (namespace is None)):
        raise unsupported(where, "a built-in tool of the type", tool.type)
    if tool.name is None:
        raise ApiError(400, f"{where} has no name; put it beside the type", f"{where}.name")
    if tool.type == "namespace":
        for index, inner in enumerate(tool.tools):
            yield from _functions(inner, f"{where}.tools.{index}", tool)
        return
    callee = Callee(namespace and namespace.name, tool.name, custom=tool.type == "custom")
    grammar = tool.format.get("definition")
    notes = namespace and namespace.description, tool.description, grammar and f"The input's grammar:\n{grammar}"
    function = {
        "name": _full_name(callee.namespace, callee.name),
        "description": "\n\n".join(filter(None, notes)) or None,
        "parameters": _CUSTOM_PARAMETERS if callee.custom else tool.parameters,
        "strict": tool.strict,
    }
    yield function, callee


def _chosen(functions: list[dict[str, Any]], choice: str | ToolChoice) -> tuple[list[dict[str, Any]], Any]:
    """The functions to offer, and the chat endpoint's `tool_choice`."""
    if isinstance(choice, str):
        return functions, choice
    if choice.type in ("function", "custom"):
        return functions, {"function": {"name": _full_name(choice.namespace, choice.name)}}
    if choice.type != "allowed_tools":
        raise unsupported("tool_choice", "a choice of the type", choice.type)
    allowed = {_full_name(tool.namespace, tool.name) for tool in choice.tools}
    if missing := allowed - {function["name"] for function in functions}:
        raise ApiError(400, f"tool_choice allows {min(missing)!r}, which is not in tools; add it there", "tool_choice")
    return [function for function in functions if function["name"] in allowed], choice.mode


def _full_name(namespace: str | None, name: str | None) -> str:
    return ".".join(filter(None, (namespace, name)))


def _settings(request: ResponsesRequest) -> dict[str, Any]:
    """What a response repeats of its request."""
    names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
    settings = request.model_dump(include=names | {"reasoning", "store", "temperature", "top_p"})
    given = request.model_dump(include={"text", "tool_choice", "tools"}, by_alias=True, exclude_unset=True)
    return settings | {"text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": []} | given
