"""What every request passes through: the API key, the limit on its body, and a watch for its client leaving."""

import asyncio
import contextlib
import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...common.sizes import format_size
from .errors import ApiError

OPEN_PATHS = ("/health", "/metrics", "/ping")


class Gate:
    """ASGI middleware. A route finds the body in `request.state.body`, and an `ExitStack` in `.cleanup`."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: int) -> None:
        self._app = app
        self._api_key = api_key
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            if scope["path"] not in OPEN_PATHS:
                self._check_key(request.headers)
            request.state.body = await self._read_body(request)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)
        except ClientDisconnect:
            return
        with contextlib.ExitStack() as request.state.cleanup:
            # Once the body is read, the only message left is the disconnect.
            tasks = asyncio.ensure_future(self._app(scope, _never, send)), asyncio.ensure_future(receive())
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await tasks[0]

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(secrets.compare_digest(each.encode("latin-1"), self._api_key.encode()) for each in given if each):
            message = "The API key is missing or wrong; send the header `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise ApiError(401, message, code="invalid_api_key")

    async def _read_body(self, request: Request) -> bytearray:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > self._max_body_bytes:
                raise ApiError(413, f"The request is larger than {format_size(self._max_body_bytes)} (--max_body_size)")
        return body


async def _never() -> Message:
    return await asyncio.Future()
