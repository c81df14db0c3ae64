"""The listening socket and the server's life, from the first request to the last."""

import asyncio
import gc
import logging
import os
import signal
import socket
import threading
import time
from types import FrameType

import uvicorn

from ...common.errors import UserError
from .app import create_app
from .errors import ApiError
from .request_log import RequestLog
from .service import Service

_log = logging.getLogger(__name__)

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep an idle connection, so they never reuse a closed one.
_LAST_WORDS_SECONDS = 0.25  # For the error to reach the clients that still read.
_EXIT_SECONDS = 2  # After a second signal, for the step in progress.


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self.interrupted = False
        self._service = service
        self._hurried = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._hurried = True
            last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [128 + sig])
            last_resort.daemon = True
            last_resort.start()
        self.should_exit = True
        self.interrupted |= sig == signal.SIGINT

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._service.options.shutdown_seconds
        _log.info("Stopping once the open requests have ended, or in %g s; a second signal does not wait", seconds)
        cutting = asyncio.ensure_future(self._cut_off(time.monotonic() + seconds))
        await super().shutdown(sockets)
        cutting.cancel()

    async def _cut_off(self, deadline: float) -> None:
        """A request whose connection is gone ends as it does when its client leaves."""
        while not self._hurried and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        _log.warning("Cutting off %d open connections (--shutdown_seconds)", len(self.server_state.connections))
        self._service.thread.fail_all(ApiError(503, "The server is stopping; send the request again"))
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def bind(host: str, port: int) -> socket.socket:
    """Takes the address before the model is loaded, to fail early. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _unusable(host, port, error) from error
    return listener


def serve(service: Service, listener: socket.socket) -> bool:
    """Serves until SIGTERM or Ctrl-C, and then until the open requests have ended or their time is up.

    Returns whether it was Ctrl-C.
    """
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        RequestLog(create_app(service)),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Uvicorn(config, service)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn's own handlers end before the engine's last step does.
        signal.signal(number, server.handle_exit)
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _unusable(host, port, error) from error
    gc.freeze()  # A full collection would walk all that start-up made, and stall every stream.

    async def run() -> None:
        service.thread.start()
        try:
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            _log.info("base URL  %s/v1 for OpenAI's clients, %s for Anthropic's", url, url)
            _log.info("Serving %s at %s", ", ".join(service.models.names), url)
            await server.serve([listener])
        finally:
            service.thread.stop()

    asyncio.run(run(), loop_factory=config.get_loop_factory())
    return server.interrupted


def _unusable(host: str, port: int, error: Exception) -> UserError:
    return UserError(f"Cannot listen on {host}:{port}: {error}; choose another --host or --port")
