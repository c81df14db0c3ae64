"""From the engine's updates to a response, whole or as server-sent events."""

import asyncio
import dataclasses
import time
import uuid
from collections.abc import AsyncIterator, Sequence

from fastapi import Response
from fastapi.responses import StreamingResponse

from ..request import Update
from ..text.vocabulary import Vocabulary
from .engine_thread import Generation
from .errors import ApiError, to_json
from .order import ChoiceWriter, Order


async def respond(generation: Generation, vocabulary: Vocabulary) -> Response:
    """A response that is not streamed is written from one merged update, so the two forms cannot differ."""
    order = generation.order
    reply = _Response(order, vocabulary)
    if order.options.stream:
        # The status waits for the first token, so that a failure before it is a proper error.
        events = _events(reply, await anext(generation), generation)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    updates: list[list[Update]] = [[] for _ in range(order.answers)]
    async for index, update in generation:
        updates[index].append(update)
    return Response(await asyncio.to_thread(reply.whole, updates), media_type="application/json")


class _Response:
    def __init__(self, order: Order, vocabulary: Vocabulary) -> None:
        self.order = order
        self._vocabulary = vocabulary
        self._head = {
            "id": f"{order.style.id_prefix}-{uuid.uuid4().hex}",
            "object": order.style.object_name,
            "created": int(time.time()),
            "model": order.model,
        }
        self._writers: dict[int, ChoiceWriter] = {}  # Of the answers that have started.
        self._prompt_tokens = sum(map(len, order.prompts))
        self._generated = self._cached = 0

    def whole(self, updates: Sequence[Sequence[Update]]) -> bytes:
        return self.body([self.choice(index, _merge(steps)) for index, steps in enumerate(updates)], with_usage=True)

    def body(self, choices: list[bytes], with_usage: bool) -> bytes:
        """Each choice is encoded by itself, since no other thread runs while JSON is written."""
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        head = to_json(self._head | ({"usage": usage} if with_usage else {}))
        return b'%b,"choices":[%b]}' % (head.removesuffix(b"}"), b",".join(choices))

    def choice(self, index: int, update: Update) -> bytes:
        order, options, first = self.order, self.order.options, index not in self._writers
        if first:
            self._writers[index] = order.style.writer(order, index, self._vocabulary)
        self._generated += len(update.tokens)
        if first and index % options.n == 0:
            self._cached += update.cached_tokens
        asked_for = isinstance(update.stop_reason, str) or update.stop_reason in order.params.stop_token_ids
        choice = {
            "index": index,
            "finish_reason": update.finish_reason,
            "stop_reason": update.stop_reason if asked_for else None,
        }
        if options.return_token_ids:
            choice["token_ids"] = [token.id for token in update.tokens]
            choice["prompt_token_ids"] = order.prompts[index // options.n].tolist() if first else None
        return to_json(choice | self._writers[index](update))


async def _events(reply: _Response, first: tuple[int, Update], generation: Generation) -> AsyncIterator[bytes]:
    options = reply.order.options.stream_options
    always_usage = options.include_usage and options.continuous_usage_stats
    yield _event(reply.body([reply.choice(*first)], always_usage))
    try:
        async for index, update in generation:
            yield _event(reply.body([reply.choice(index, update)], always_usage))
        if options.include_usage:
            yield _event(reply.body([], with_usage=True))
    except ApiError as error:
        yield _event(to_json(error.body))
    yield _event(b"[DONE]")


def _event(data: bytes) -> bytes:
    """JSON may hold these three line breaks unescaped, but some clients split lines at them."""
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + data + b"\n\n"


def _merge(updates: Sequence[Update]) -> Update:
    return dataclasses.replace(
        updates[-1],
        tokens=[token for update in updates for token in update.tokens],
        text="".join(update.text for update in updates),
        prompt_logprobs=updates[0].prompt_logprobs,
    )
