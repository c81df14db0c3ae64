"""What one request may hold. Each limit is well above what real clients send; see docs/reference/serving.md."""

import numpy as np

from ..common.errors import UserError

MAX_DEPTH = 100
MAX_VALUES = 1_200_000
MAX_STRUCTURES = 200_000  # Objects, lists and keys, which each take far more memory than a number.
MAX_TOKENS = 2**20  # Of all prompts together.
MAX_PROMPTS = 4096
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_ANSWERS = 128  # For each prompt.
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 1024
MAX_BIASES = 4096
MAX_CHOICES = 10_000
MAX_GRAMMAR_LENGTH = 2**20
MAX_REPEATED_LENGTH = 2**23  # Of the prompts that a reply repeats, once for each answer.

_NOT_SIGNS = bytes(set(range(256)) - set(b'"[]{},:'))


def check_shape(body: bytes) -> None:
    """Refuses JSON that is too deep or has too many parts, from its punctuation alone: no value is built."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    signs = body.translate(None, _NOT_SIGNS)
    codes = np.frombuffer(signs, np.uint8)
    quoted = codes == ord('"')
    np.logical_xor.accumulate(quoted, out=quoted)
    signs = codes[np.logical_not(quoted, out=quoted)].tobytes()
    containers = signs.count(b"[") + signs.count(b"{")
    check_count("objects, lists and keys", containers + signs.count(b":"), MAX_STRUCTURES)
    check_count("values", containers + signs.count(b","), MAX_VALUES)
    # Past this many brackets there are more that close than open, and the parser says so.
    brackets = np.frombuffer(signs.translate(None, b'",:')[: 2 * containers], np.uint8)
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1)
    check_count("levels of nesting", int(steps.cumsum().max(initial=0)), MAX_DEPTH)


def check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise UserError(f"The request has {count:,} {what}, but the limit is {limit:,}; send less at once")
