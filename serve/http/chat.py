"""`/v1/chat/completions`."""

import uuid
from typing import Any

from ...paging.errors import UserError
from ..request import Constraint, Update
from .conversation import render
from .grammar import as_grammar, requested_format
from .logprobs import LogprobWriter
from .protocol import ChatRequest, Tool
from .replies import Order
from .reply_parser import ReplyParser
from .service import Service
from .thinking import AfterThinking, Stage


def prepare_chat(service: Service, body: bytes) -> Order:
    request, vocabulary = ChatRequest.parse(body), service.engine.vocabulary
    model = service.models.find(request.model)
    if request.top_logprobs and not request.logprobs:
        raise UserError("top_logprobs needs logprobs to be true")
    tools = [] if request.tool_choice == "none" else request.tools
    text = render(request, tools, service.engine.tokenizer, service.tool_format)
    tool_format, thinking = service.tool_format if tools else None, service.thinking
    stage: Stage = thinking.stage_after(text) if thinking else "answer"
    if stage == "start" and request.continue_final_message:
        stage = "answer"

    markers = [*(tool_format.markers if tool_format else ())]
    if thinking and stage != "answer":
        markers += [thinking.opener, thinking.closer]
    limit = {} if request.max_completion_tokens is None else {"max_tokens": request.max_completion_tokens}
    logprobs = request.top_logprobs if request.logprobs else None
    params = request.sampling_params(service.sampling_defaults, logprobs=logprobs, keep_special_tokens=markers, **limit)

    grammar = _grammar(service, request, tools)
    matcher = None if grammar is None else service.grammars.compile(grammar)

    def new_constraint() -> Constraint:
        assert matcher is not None
        return AfterThinking(matcher.copy(), thinking, stage, vocabulary) if thinking else matcher.copy()

    submissions = service.submissions(
        request, [text], bool(request.add_special_tokens), params, new_constraint if matcher else None
    )
    writer = LogprobWriter(vocabulary, request.return_tokens_as_token_ids)
    return Order(
        request=request,
        model=model,
        id_prefix="chatcmpl",
        object_name="chat.completion.chunk" if request.stream else "chat.completion",
        submissions=submissions,
        writers=[_Choice(request, ReplyParser(thinking, stage, tool_format), writer).write for _ in submissions],
    )


def _grammar(service: Service, request: ChatRequest, tools: list[Tool]) -> str | None:
    form, choice = requested_format(request), request.tool_choice
    functions, parallel = [tool.function for tool in tools], request.parallel_tool_calls
    if isinstance(choice, Tool):
        functions, parallel = [function for function in functions if function.name == choice.function.name], False
    required = choice not in ("none", "auto")
    if required and not functions:
        raise UserError("tool_choice asks for a function that is not in tools; add it there")
    if isinstance(form, str) and (required or any(function.strict for function in functions)):
        raise UserError("A regex, choice or grammar cannot be combined with a forced or strict tool; leave one out")
    if functions and not isinstance(form, str) and (required or form is not None or any(f.strict for f in functions)):
        assert service.tool_format is not None
        return service.grammars.for_tools(
            service.tool_format, functions, parallel=parallel, required=required, answer=form
        )
    return None if form is None else as_grammar(form)


class _Choice:
    def __init__(self, request: ChatRequest, parser: ReplyParser, logprobs: LogprobWriter) -> None:
        self._request = request
        self._parser = parser
        self._logprobs = logprobs
        self._started = False

    def write(self, update: Update) -> dict[str, Any]:
        request, parts = self._request, self._parser.add(update.text, last=update.finish_reason is not None)
        calls = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            for call in parts.calls[: None if request.parallel_tool_calls else 1]
        ]
        fields: dict[str, Any] = {"logprobs": self._logprobs.for_chat(update.tokens) if request.logprobs else None}
        if calls and update.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if not request.stream:
            content = parts.content or (None if calls or parts.reasoning else "")
            message = {"role": "assistant", "content": content, "reasoning": parts.reasoning or None}
            return fields | {"message": message | ({"tool_calls": calls} if calls else {})}
        delta: dict[str, Any] = {} if self._started else {"role": "assistant"}
        self._started = True
        if parts.reasoning:
            delta["reasoning"] = parts.reasoning
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        if parts.content or not (parts.reasoning or calls):
            delta["content"] = parts.content
        return fields | {"delta": delta}
