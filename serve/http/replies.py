"""From the engine's updates to a response, whole or as server-sent events."""

import asyncio
import dataclasses
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from ..request import Update
from .engine_thread import Generation, Submission
from .errors import ApiError, to_json
from .protocol import GenerationRequest

# Turns each update of one answer into the fields of a choice that are its endpoint's own.
type ChoiceWriter = Callable[[Update], dict[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    """A request that is ready for the engine, with a writer for each submission."""

    request: GenerationRequest
    model: str
    id_prefix: str
    object_name: str
    submissions: Sequence[Submission]
    writers: Sequence[ChoiceWriter]


async def respond(order: Order, generation: Generation) -> Response:
    """A response that is not streamed is written from one merged update, so the two forms cannot differ."""
    reply = _Reply(order)
    if order.request.stream:
        # The status waits for the first token, so that a failure before it is a proper error.
        events = _events(reply, await anext(generation), generation)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    updates: list[list[Update]] = [[] for _ in order.submissions]
    async for index, update in generation:
        updates[index].append(update)
    return Response(await asyncio.to_thread(reply.whole, updates), media_type="application/json")


class _Reply:
    def __init__(self, order: Order) -> None:
        self.order = order
        self._head = {
            "id": f"{order.id_prefix}-{uuid.uuid4().hex}",
            "object": order.object_name,
            "created": int(time.time()),
            "model": order.model,
        }
        self._started: set[int] = set()
        self._prompt_tokens = sum(len(each.prompt) for each in order.submissions[:: order.request.n])
        self._generated = self._cached = 0

    def whole(self, updates: Sequence[Sequence[Update]]) -> bytes:
        return self.body([self.choice(index, _merge(steps)) for index, steps in enumerate(updates)], with_usage=True)

    def body(self, choices: list[dict[str, Any]], with_usage: bool) -> bytes:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        return to_json(self._head | {"choices": choices} | ({"usage": usage} if with_usage else {}))

    def choice(self, index: int, update: Update) -> dict[str, Any]:
        request, submission, first = self.order.request, self.order.submissions[index], index not in self._started
        self._started.add(index)
        self._generated += len(update.tokens)
        if first and index % request.n == 0:
            self._cached += update.cached_tokens
        asked_for = isinstance(update.stop_reason, str) or update.stop_reason in submission.params.stop_token_ids
        choice = {
            "index": index,
            "finish_reason": update.finish_reason,
            "stop_reason": update.stop_reason if asked_for else None,
        }
        if request.return_token_ids:
            choice["token_ids"] = [token.id for token in update.tokens]
            choice["prompt_token_ids"] = submission.prompt if first else None
        return choice | self.order.writers[index](update)


async def _events(reply: _Reply, first: tuple[int, Update], generation: Generation) -> AsyncIterator[bytes]:
    options = reply.order.request.stream_options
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
