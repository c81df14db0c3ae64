"""Finds the rendering of a conversation's first messages in the rendering of them all.

It is not always a prefix. Qwen3 drops earlier reasoning, Mistral moves the system message and the tools, and Gemma 4
leaves a turn open when the model goes on after a tool's result. But control tokens are still written as many times.
"""

from collections.abc import Sequence
from typing import Any


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the common prefix."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(at for at in range(length) if first[at] != second[at])


def last_control(text: str, controls: Sequence[str]) -> str | None:
    control = max(controls, key=text.rfind, default=None)
    return control if control and control in text else None


def end_of(part: str, whole: str, controls: Sequence[str]) -> int | None:
    """Where `part` ends in `whole`, if that can be told."""
    closer = last_control(part, controls)
    if closer is None:
        return None
    closed, _ = _after_last_control(part, whole, controls)
    unclosed, is_all_there = _after_last_control(part.rpartition(closer)[0], whole, controls)
    if unclosed is not None and is_all_there and not whole.startswith(closer, unclosed):
        return unclosed if closed is None else min(unclosed, closed)
    return closed


def _after_last_control(part: str, whole: str, controls: Sequence[str]) -> tuple[int | None, bool]:
    """The end of what both have after that control token, and whether that is all the rest of `part`."""
    control = last_control(part, controls)
    if control is None or whole.count(control) < part.count(control):
        return None, False
    tail, rest = part.rpartition(control)[2], whole.split(control, part.count(control))[-1]
    return len(whole) - len(rest) + shared_length(tail, rest), rest.startswith(tail)
