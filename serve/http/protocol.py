"""Request bodies: OpenAI's fields and vLLM's extras. Any other field is refused."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, StrictInt

from ..request import MAX_ALTERNATIVES, SamplingParams
from .errors import ApiError

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 256

type Schema = dict[str, Any]

# Options that we lack, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "early_stopping": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "include_obfuscation": (False,),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "priority": (0,),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (True, False),  # No space is ever added, and harnesses send both.
    "store": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}
# These describe a request, and ask for nothing.
_LABELS = {"metadata", "prompt_cache_key", "request_id", "safety_identifier", "user"}


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {
            name: value
            for name, value in values.items()
            if value is not None and name not in _LABELS and value not in _NEUTRAL.get(name, ())
        }

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            raise _explain(max(error.errors(), key=lambda fault: len(fault["loc"]))) from error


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
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    definition: Schema = Field(alias="schema")
    strict: bool = True  # A schema is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    json_schema: Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None
    grammar: str | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Body):
    model: str | None = None


class GenerationRequest(ModelRequest):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(min_length=1)] | None = None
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
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] | None,
        Field(max_length=MAX_STOPS),
        pydantic.BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = None
    include_stop_str_in_output: bool | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    def sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        names = {field.name for field in dataclasses.fields(SamplingParams)} & set(GenerationRequest.model_fields)
        given = {name: getattr(self, name) for name in names & self.model_fields_set}
        return SamplingParams(**{**defaults, **given, **overrides})


class CompletionRequest(GenerationRequest):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Conversation(Body):
    messages: list[ChatMessage] = []
    tools: list[Tool] = []
    documents: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # By default, unless the last message is continued.
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # By default, only to text that no template has rendered.


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    echo: Literal[False] = False


class TokenizeRequest(ModelRequest, Conversation):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: list[StrictInt]


def _explain(fault: Any) -> ApiError:
    # A location also names the member of each union that was tried, such as `list[str]` or `Tool`.
    parts = [str(part) for part in fault["loc"]]
    if fault["type"] == "extra_forbidden":
        name = ".".join([*filter(_is_field, parts[:-1]), parts[-1]])
        return ApiError(400, f"{name} is not supported; leave it out", param=name, code="unsupported_parameter")
    name = ".".join(filter(_is_field, parts))
    return ApiError(400, f"{name or 'The request body'}: {fault['msg']}", param=name or None)


def _is_field(part: str) -> bool:
    return part == part.lower() and "[" not in part and part not in ("str", "int")
