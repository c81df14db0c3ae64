"""Errors in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import Response

from ...common.errors import UserError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_MAX_MESSAGE_LENGTH = 1000


class ApiError(Exception):
    """For a status other than a `UserError`'s 400, or to name the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        message, param = shorten(message), param and shorten(param)
        super().__init__(status, message, param, code)  # It pickles by these.
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UserError):
            return cls(400, str(error))
        return cls(500, "The server failed on this request; its log has the cause")

    def response(self) -> Response:
        return Response(to_json(self.body), self.status, _HEADERS.get(self.status), "application/json")


def shorten(message: str) -> str:
    """To one line of a readable length, as a message may quote any part of a request. The fix is at its end."""
    half = _MAX_MESSAGE_LENGTH // 2
    short = message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[: half - 3]}...{message[-half:]}"
    return " ".join(short.splitlines())


def to_json(value: Any) -> bytes:
    """A lone surrogate, which a model can write as an escape in a tool call, stays an escape."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode(
        errors="backslashreplace"
    )
