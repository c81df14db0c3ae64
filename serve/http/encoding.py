"""JSON and server-sent events as bytes."""

import json
from typing import Any


def to_json(value: Any) -> bytes:
    """A lone surrogate, which a model can write as an escape in a tool call, stays an escape."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode(
        errors="backslashreplace"
    )


def event(data: bytes, name: str | None = None) -> bytes:
    """JSON may hold these three line breaks unescaped, but some clients split lines at them."""
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + data + b"\n\n"
