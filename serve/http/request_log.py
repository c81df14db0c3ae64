"""A line in the log for each request. It has counts and times, and nothing of a prompt or an answer."""

import logging
import time
import urllib.parse

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .engine_thread import Generation
from .gate import OPEN_PATHS

_log = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # As nginx writes it.
_MAX_PATH_LENGTH = 80


class RequestLog:
    """ASGI middleware. A route that generates leaves its `Generation` in `request.state.generation`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, state = time.monotonic(), _CLIENT_LEFT, scope.setdefault("state", {})

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            words = [time.strftime("%Y-%m-%d %H:%M:%S"), scope["method"]]
            words += [urllib.parse.quote(scope["path"])[:_MAX_PATH_LENGTH], str(status)]
            words += _figures(state["generation"], start) if "generation" in state else []
            is_probe = scope["path"] in OPEN_PATHS and status == 200
            level = logging.DEBUG if is_probe else logging.WARNING if status >= 500 else logging.INFO
            _log.log(level, "%s total=%.3fs", " ".join(words), time.monotonic() - start)


def _figures(generation: Generation, start: float) -> list[str]:
    tally = generation.tally
    words = [
        f"model={generation.order.model}",
        f"prompt={sum(map(len, generation.order.prompts))}",
        f"cached={tally.cached}",
        f"generated={tally.generated}",
        f"finish={','.join(sorted(tally.endings))}",
    ]
    if tally.first_token_at is not None:
        words += [f"queued={tally.queued_seconds:.3f}s", f"first_token={tally.first_token_at - start:.3f}s"]
    return words
