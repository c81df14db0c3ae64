"""Sending streamed requests to an OpenAI-compatible server on a schedule, and timing what comes back."""

import asyncio
import dataclasses
import json
import time
import urllib.parse
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import aiohttp

from ...common.errors import UserError

ENDPOINTS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
_CONNECT_SECONDS = 30
_FAULTS = (aiohttp.ClientError, TimeoutError, OSError)


@dataclasses.dataclass(frozen=True)
class Server:
    url: str  # Without /v1.
    api_key: str | None = None
    endpoint: str = "completions"
    timeout: float = 600.0  # The longest silence, in seconds.

    @classmethod
    def at(cls, url: str, **options: Any) -> "Server":
        try:
            parts = urllib.parse.urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
        except ValueError:
            usable = False
        if "@" in url:
            raise UserError("--base_url holds a user name or password; leave it out, and give a key with --api_key")
        if not usable:
            raise UserError(f"--base_url={url} is not a server's address; write it like http://127.0.0.1:8000")
        return cls(url.rstrip("/").removesuffix("/v1"), **options)

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # Its default would queue all but 100 requests here.
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=self.timeout),
        )


@dataclasses.dataclass
class Reply:
    """Times are in seconds on one clock. Token counts are the server's, if it gave them."""

    sent: float
    ended: float = 0.0
    chunks: list[float] = dataclasses.field(default_factory=list)
    text: str = ""  # With any reasoning.
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None


class _StreamError(Exception):
    pass


def send_all(
    server: Server, bodies: Sequence[Mapping[str, Any]], arrivals: Sequence[float], concurrency: int | None
) -> list[Reply]:
    async def run() -> list[Reply]:
        gate, encoded = asyncio.Semaphore(concurrency or len(bodies)), [json.dumps(body).encode() for body in bodies]
        async with server.session() as session:
            start = time.perf_counter()

            async def send(body: bytes, arrival: float) -> Reply:
                await asyncio.sleep(max(start + arrival - time.perf_counter(), 0))
                async with gate:
                    return await _request(session, server, body)

            return await asyncio.gather(*map(send, encoded, arrivals))

    return asyncio.run(run())


def fetch_json(server: Server, path: str) -> Any:
    """None if the server lacks the route."""

    async def run() -> Any:
        async with server.session() as session, session.get(server.url + path, allow_redirects=False) as response:
            if response.status in (401, 403) and path.startswith("/v1"):
                raise UserError(f"{server.url} refuses the request with {response.status}; give its key with --api_key")
            return await response.json(content_type=None) if response.status == 200 else None

    try:
        return asyncio.run(run())
    except UserError:
        raise
    except _FAULTS as error:
        raise UserError(f"Cannot reach {server.url} ({_describe(error)}); start the server, or correct it") from error
    except ValueError:
        return None


async def _request(session: aiohttp.ClientSession, server: Server, body: bytes) -> Reply:
    reply, url = Reply(time.perf_counter()), server.url + ENDPOINTS[server.endpoint]
    try:
        headers = {"Content-Type": "application/json"}
        async with session.post(url, data=body, headers=headers, allow_redirects=False) as response:
            if response.status != 200:
                raise _StreamError(f"HTTP {response.status}: {_message(await response.text(errors='replace'))}")
            await _read_stream(response, reply)
    except (*_FAULTS, _StreamError) as error:
        reply.error = _describe(error)
    except (ValueError, TypeError, AttributeError, LookupError):
        reply.error = "The stream holds an event that is not a completion chunk"
    if reply.error and server.api_key:  # Some servers quote it.
        reply.error = reply.error.replace(server.api_key, "***")
    reply.ended = time.perf_counter()
    return reply


async def _read_stream(response: aiohttp.ClientResponse, reply: Reply) -> None:
    pieces: list[tuple[float, str]] = []
    finished = False
    async for data in _events(response):
        now = time.perf_counter()
        if data == b"[DONE]":
            finished = True
            continue
        event = json.loads(data)
        if event.get("error") or event.get("object") == "error":
            raise _StreamError(f"The stream failed: {_message(data.decode())}")
        if usage := event.get("usage"):
            counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
            counts.append((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
            reply.input_tokens, reply.output_tokens, reply.cached_tokens = (_count(count) for count in counts)
        for choice in (event.get("choices") or ())[:1]:
            if (reason := choice.get("finish_reason")) in ("error", "abort"):
                raise _StreamError(f"The stream ended with the reason {reason}")
            finished |= reason is not None
            text = _text(choice)
            if text or not (choice.get("delta") or {}).get("role"):  # A role alone comes before any token.
                pieces.append((now, text))
    if not finished:
        raise _StreamError("The stream ended before its answer did" if pieces else "The reply is not an event stream")
    # An empty piece is a special token or part of a character, unless there are more pieces than tokens.
    if len(pieces) > (reply.output_tokens or 0):
        pieces = [piece for piece in pieces if piece[1]] or pieces[: reply.output_tokens or 0]
    if not pieces:
        raise _StreamError("The answer has no tokens")
    reply.chunks, reply.text = [when for when, _ in pieces], "".join(text for _, text in pieces)


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of each server-sent event. aiohttp's own line reader refuses long lines."""
    rest = b""
    async for received in response.content.iter_any():
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                yield data
    if rest.strip() in (b"data: [DONE]", b"data:[DONE]"):
        yield b"[DONE]"


def _text(choice: Mapping[str, Any]) -> str:
    delta = choice.get("delta") or {}
    calls = [(call.get("function") or {}).get("arguments") for call in delta.get("tool_calls") or ()]
    parts = [choice.get("text"), delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content"), *calls]
    return "".join(filter(None, parts))


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _message(body: str) -> str:
    try:
        error = json.loads(body)
        error = error.get("error") or error
        body = str(error.get("message") or error) if isinstance(error, dict) else str(error)
    except (ValueError, AttributeError):
        pass
    return " ".join(body.split())[:300]


def _describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.SocketTimeoutError):
        return "The server was silent for longer than --request_timeout"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "The connection closed during the answer"
    return " ".join(str(error).split()) or type(error).__name__
