"""The listening socket and the server's life, from the first request to the last."""

import asyncio
import gc
import logging
import signal
import socket

import uvicorn

from ...paging.errors import UserError
from .app import create_app
from .service import Service

_log = logging.getLogger(__name__)

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep an idle connection, so they never reuse a closed one.


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Stopping once the open requests have ended; Ctrl-C does not wait for them")
        await super().shutdown(sockets)
        if self.force_exit:  # uvicorn would log a traceback for each request that is cut off.
            logging.getLogger("uvicorn.error").disabled = True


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


def serve(service: Service, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until the open requests have ended."""
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        create_app(service),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    # uvicorn raises the signal again once it has drained, which by default would make the exit look like a crash.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _unusable(host, port, error) from error
    gc.freeze()  # A full collection would walk all that start-up made, and stall every stream.

    async def run() -> None:
        service.thread.start()
        try:
            _log.info(
                "Serving %s at http://%s:%d",
                ", ".join(service.models.names),
                f"[{host}]" if ":" in host else host,
                port,
            )
            await server.serve([listener])
        finally:
            service.thread.stop()

    asyncio.run(run(), loop_factory=config.get_loop_factory())


def _unusable(host: str, port: int, error: Exception) -> UserError:
    return UserError(f"Cannot listen on {host}:{port}: {error}; choose another --host or --port")
