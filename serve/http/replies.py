"""From the engine's updates to a response, whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Response
from fastapi.responses import StreamingResponse

from ..request import Update
from .engine_thread import Generation
from .errors import ApiError
from .order import Reply


async def respond(generation: Generation, reply: Reply) -> Response:
    if generation.order.options.stream:
        # The status waits for the first token, so that a failure before it is a proper error.
        events = _events(reply, await anext(generation), generation)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    updates: list[list[Update]] = [[] for _ in range(generation.order.answers)]
    async for index, update in generation:
        updates[index].append(update)
    return Response(await asyncio.to_thread(reply.whole, updates), media_type="application/json")


async def _events(reply: Reply, first: tuple[int, Update], generation: Generation) -> AsyncIterator[bytes]:
    yield b"".join(reply.events(*first))
    try:
        async for index, update in generation:
            yield b"".join(reply.events(index, update))
        yield b"".join(reply.ending())
    except ApiError as error:
        yield b"".join(reply.failure(error))
