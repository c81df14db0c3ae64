"""`/v1/chat/completions`. The two other chat APIs translate their requests into this one's."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ...common.errors import UserError
from ..request import Update
from ..text.dialect import Offered, Reading, Splitter, Wanted
from ..text.tool_calls import joined
from ..text.vocabulary import Vocabulary
from .choices import Choices
from .conversation import render
from .formats import requested_format
from .logprobs import LogprobWriter
from .order import Order, Reply, Style
from .protocol import ChatRequest, Tool
from .reader import Reader


@dataclasses.dataclass(frozen=True)
class _ChatStyle:
    reading: Reading

    def reply(self, order: Order, vocabulary: Vocabulary) -> Reply:
        name = "chat.completion.chunk" if order.options.stream else "chat.completion"
        return Choices(order, "chatcmpl", name, lambda _: _ChatChoice(order, self.reading, vocabulary).write)


def prepare_chat(reader: Reader, request: ChatRequest, style: Callable[[Reading], Style] = _ChatStyle) -> Order:
    dialect, choice = reader.dialect(request.model), request.tool_choice
    if request.top_logprobs and not request.logprobs:
        raise UserError("top_logprobs needs logprobs to be true")
    text = chat_prompt(reader, request)
    wanted = Wanted(
        form=requested_format(request),
        functions=[Offered(x.function.name, x.function.parameters, x.function.strict) for x in _offered(request)],
        calls="required" if choice == "required" else "auto",
        only=choice.function.name if isinstance(choice, Tool) else None,
        parallel=request.parallel_tool_calls,
        continued=request.continue_final_message,
    )
    grammar, reading = dialect.expect(text, wanted)
    params = request.sampling_params(
        reader.sampling_defaults,
        logprobs=request.top_logprobs if request.logprobs else None,
        keep_special_tokens=reading.markers,
        starts_text=not request.continue_final_message and grammar is None,  # A space that a grammar asks for stays.
        **({} if request.max_completion_tokens is None else {"max_tokens": request.max_completion_tokens}),
    )
    return Order(
        model=reader.models.find(request.model),
        prompts=reader.encode(request, [text], bool(request.add_special_tokens)),
        params=params,
        grammar=grammar,
        options=request.reply_options(),
        style=style(reading),
    )


def chat_prompt(reader: Reader, request: ChatRequest) -> str:
    dialect = reader.dialect(request.model)
    return render(request, _offered(request), dialect.tokenizer, dialect.replies, reader.template_defaults)


def up_to_the_limit(reader: Reader, order: Order) -> Order:
    """Agents ask for more tokens than a small context holds. Their vendors take that as a bound, and so do we."""
    if len(order.prompts[0]) + (order.params.max_tokens or 0) <= reader.max_model_len:
        return order
    return dataclasses.replace(order, params=dataclasses.replace(order.params, max_tokens=None))


def _offered(request: ChatRequest) -> list[Tool]:
    return [] if request.tool_choice == "none" else request.tools


class _ChatChoice:
    def __init__(self, order: Order, reading: Reading, vocabulary: Vocabulary) -> None:
        self._streams = order.options.stream
        self._splitter = Splitter(reading)
        self._logprobs = LogprobWriter(vocabulary, order.options.return_tokens_as_token_ids)
        self._has_logprobs = order.params.logprobs is not None
        self._started = False

    def write(self, update: Update) -> dict[str, Any]:
        index = self._splitter.calls - 1
        parts = self._splitter.add(update)
        fields: dict[str, Any] = {"logprobs": self._logprobs.for_chat(update.tokens) if self._has_logprobs else None}
        if update.finish_reason == "stop" and self._splitter.has_whole_calls():
            fields["finish_reason"] = "tool_calls"
        if not self._streams:
            calls = [call.as_tool_call() for call in joined(parts.calls)]
            content = parts.content or (None if calls or parts.reasoning else "")
            message = {"role": "assistant", "content": content, "reasoning": parts.reasoning or None}
            return fields | {"message": message | ({"tool_calls": calls} if calls else {})}
        delta: dict[str, Any] = {} if self._started else {"role": "assistant"}
        self._started = True
        if parts.reasoning:
            delta["reasoning"] = parts.reasoning
        for call in parts.calls:
            index += bool(call.name)
            delta.setdefault("tool_calls", []).append({"index": index, **call.as_tool_call()})
        if parts.content or not (parts.reasoning or self._splitter.calls):
            delta["content"] = parts.content
        return fields | {"delta": delta}
