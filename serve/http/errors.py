"""Errors in OpenAI's shape and in Anthropic's."""

from typing import Any

from starlette.responses import Response

from ...common.errors import UserError
from .encoding import to_json

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_PATH = "/v1/messages"
_MAX_MESSAGE_LENGTH = 1000


class ApiError(Exception):
    """For a status other than a `UserError`'s 400, or to name the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        message, param = shorten(message), param and shorten(param)
        super().__init__(status, message, param, code)  # It pickles by these.
        self.status, self.message = status, message
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UserError):
            return cls(400, str(error))
        return cls(500, "The server failed on this request; its log has the cause")

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> Response:
        body = self.anthropic_body if path.startswith(_ANTHROPIC_PATH) else self.body
        return Response(to_json(body), self.status, _HEADERS.get(self.status), "application/json")


def unsupported(where: str, what: str, value: str) -> ApiError:
    message = f"{where} is {what} {value!r}, which this server does not support; leave it out"
    return ApiError(400, message, where, "unsupported_value")


def shorten(message: str) -> str:
    """To one line of a readable length, as a message may quote any part of a request. The fix is at its end."""
    half = _MAX_MESSAGE_LENGTH // 2
    short = message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[: half - 3]}...{message[-half:]}"
    return " ".join(short.splitlines())
