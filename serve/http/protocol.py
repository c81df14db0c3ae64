"""Request bodies: OpenAI's fields and vLLM's extras. `fields` says what becomes of any other."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field, StrictInt

from .. import request_limits as limits
from ..request import MAX_ALTERNATIVES, SamplingParams
from ..text.lark import Schema
from . import fields
from .errors import ApiError

# Otherwise a list with a million wrong items gets a million errors.
type Items[T] = Annotated[list[T], Field(fail_fast=True)]
type Choices = Annotated[list[str], Field(min_length=1, max_length=limits.MAX_CHOICES, fail_fast=True)]
type FunctionName = Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=128)]
type Stops = Annotated[
    list[Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]],
    Field(max_length=limits.MAX_STOPS, fail_fast=True),
    pydantic.BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Body(pydantic.BaseModel):
    """A field that is null takes its default. The names of ignored fields go to the context, if there is one."""

    # Fields that would change the answer at another endpoint or server, and are refused like those in `fields`.
    foreign: ClassVar[frozenset[str]] = frozenset()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, values: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name in [name for name in given if name not in known]:
            if fields.is_refused(name, given[name]) or (name in cls.foreign and given[name]):
                raise ApiError(400, f"{name} is not supported; leave it out", name, "unsupported_parameter")
            if info.context is not None and fields.is_worth_logging(name) and len(info.context) < fields.MAX_LOGGED:
                info.context[name[: fields.MAX_LOGGED_LENGTH]] = None
        return given

    @classmethod
    def checked(cls, values: Any, where: str = "", ignored: dict[str, None] | None = None) -> Self:
        """`where` is the place of `values` in the body."""
        try:
            return cls.model_validate(values, context=ignored)
        except pydantic.ValidationError as error:
            raise _explain(max(error.errors(include_input=False), key=_reach), where) from error


class Echoed(pydantic.BaseModel):
    """Part of a conversation. Clients send our replies back with notes of their own, such as `parsed`."""

    model_config = pydantic.ConfigDict(extra="ignore")


class ContentPart(Echoed):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Echoed):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Echoed):
    id: str = ""
    function: CalledFunction


class ChatMessage(Echoed):
    role: str
    content: str | Items[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    deferred: bool = Field(False, exclude=True)  # It may be called, but the prompt does not list it.


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    definition: Schema = Field(alias="schema")
    strict: bool = True  # A schema is always enforced.


class ResponseFormat(Body):
    foreign = frozenset({"schema"})

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    json_schema: Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class RequestBody(Body):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> tuple[Self, list[str]]:
        """The request, and the names of the fields that it ignores."""
        limits.check_shape(body)
        try:
            values = pydantic_core.from_json(body)
        except ValueError as error:
            raise ApiError(400, f"The request body: Invalid JSON: {error}") from error
        ignored: dict[str, None] = {}
        return cls.checked(values, ignored=ignored), list(ignored)


class ReplyOptions(Body):
    n: Annotated[int, Field(ge=1, le=limits.MAX_ANSWERS)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class GenerationRequest(RequestBody, ReplyOptions):
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | None = None

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    # `SamplingParams` has the defaults and the ranges of these.
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: Stops = []
    include_stop_str_in_output: bool | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=limits.MAX_STOP_TOKENS, fail_fast=True)] = []
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > limits.MAX_BIASES:
            raise ValueError(f"it has {len(biases):,} tokens, but the limit is {limits.MAX_BIASES:,}")
        return biases

    def reply_options(self) -> ReplyOptions:
        return ReplyOptions.model_construct(**{name: getattr(self, name) for name in ReplyOptions.model_fields})

    def sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        names = {field.name for field in dataclasses.fields(SamplingParams)} & set(GenerationRequest.model_fields)
        given = {name: getattr(self, name) for name in names & self.model_fields_set}
        return SamplingParams(**{**defaults, **given, **overrides})


class CompletionRequest(GenerationRequest):
    foreign = frozenset({"max_completion_tokens", "messages", "tools"})

    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ConversationRequest(Body):
    messages: Annotated[list[ChatMessage], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)] = []
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    documents: Items[dict[str, Any]] = []
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # By default, unless the last message is continued.
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # By default, only to text that no template has rendered.

    @pydantic.model_validator(mode="after")
    def _pass_effort_on(self) -> Self:
        """Some templates read the effort itself, and others only whether to think."""
        if (effort := self.reasoning_effort) is not None:
            implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            self.chat_template_kwargs = implied | self.chat_template_kwargs
        return self


class ChatRequest(GenerationRequest, ConversationRequest):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    echo: Literal[False] = False


class TranslatedRequest(RequestBody):
    """A request of another chat API. These fields mean there what they do in a `ChatRequest`."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] = {}
    structured_outputs: StructuredOutputs | None = None

    def as_chat(self, variables: Mapping[str, Any], **translated: Any) -> ChatRequest:
        """`variables` are for the template, unless the request sets them itself."""
        shared = self.model_dump(include=set(TranslatedRequest.model_fields), by_alias=True)
        return ChatRequest.checked(
            shared | translated | {"chat_template_kwargs": {**variables, **self.chat_template_kwargs}}
        )


class TokenizeRequest(RequestBody, ConversationRequest):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody):
    tokens: Annotated[list[StrictInt], Field(max_length=limits.MAX_TOKENS, fail_fast=True)]


def _reach(fault: Any) -> tuple[int, list[int]]:
    """Of a union's members, the one that got furthest into the value is the one that the client meant."""
    return len(fault["loc"]), [part for part in fault["loc"] if isinstance(part, int)]


def _explain(fault: Any, where: str) -> ApiError:
    # A location also names the member of each union that was tried, such as `list[str]` or `Tool`.
    name = ".".join(filter(None, [where, *filter(_is_field, map(str, fault["loc"]))]))
    return ApiError(400, f"{name or 'The request body'}: {fault['msg']}", param=name or None)


def _is_field(part: str) -> bool:
    return part == part.lower() and "[" not in part and part not in ("str", "int")
