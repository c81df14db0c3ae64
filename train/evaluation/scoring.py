"""How an answer is compared with the expected one."""

import dataclasses
import functools
import inspect
import json
import math
import pkgutil
import re
import runpy
from collections.abc import Callable
from typing import Any

from ...common.errors import UserError
from ...common.options import Group, declared

ANSWERS = Group("Scoring answers")


@dataclasses.dataclass(frozen=True)
class Scoring:
    eval_answers: int | None = ANSWERS.option(
        None, "The held-out rows to answer; 0 for only the loss. Default: all in eval, and 32 in finetune."
    )
    max_tokens: int | None = ANSWERS.option(
        None, "The longest answer. Default: twice the longest expected one, and at least 64."
    )
    pattern: str | None = ANSWERS.option(
        None, "A regular expression. Its first group, in its last match, must be the same in both answers."
    )
    metric: str | Callable[..., Any] | None = ANSWERS.option(  # noqa: RUF009 - it makes a field
        None, "FILE.py:NAME or MODULE:NAME of a function(answer, expected, row) that returns a number. More is better."
    )

    def __post_init__(self) -> None:
        for name, least in {"eval_answers": 0, "max_tokens": 1}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise UserError(f"--{name} is {value}, but must be at least {least}")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UserError(f"--pattern={self.pattern} is not a regular expression ({error}); repair it") from error
        _ = self._function  # Loading it checks it.

    @property
    def names(self) -> list[str]:
        """Of its figures, with the one that the user is likeliest to mean last."""
        return ["valid_json", "exact_match", *["pattern_match"] * bool(self.pattern), *["score"] * bool(self.metric)]

    def settings(self) -> dict[str, Any]:
        """By flag."""
        values = {field.name: getattr(self, field.name) for field, _ in declared(self)}
        if callable(function := self.metric):
            values["metric"] = f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"
        return values

    def figures(self, answer: str, expected: str, row: Any) -> dict[str, float]:
        """A thought is no part of either answer, nor is the space around them."""
        answer, expected = (text.rpartition("</think>")[2].strip() for text in (answer, expected))
        figures = {"valid_json": float(_is_json(answer)), "exact_match": float(answer == expected)}
        if self.pattern:
            figures["pattern_match"] = float(_have_same_capture(re.compile(self.pattern), answer, expected))
        if self._function:
            figures["score"] = self._score(self._function, answer, expected, row)
        return figures

    def _score(self, function: Callable[..., Any], answer: str, expected: str, row: Any) -> float:
        problem = f"--metric={self.settings()['metric']}"
        try:
            value = function(answer, expected, *[row] * _takes(function, 3))
        except Exception as error:
            raise UserError(f"{problem} failed on the answer {answer[:60]!r} ({error!r}); mend it") from error
        if not (hasattr(value, "__float__") and math.isfinite(value)):
            raise UserError(f"{problem} returned {value!r:.60} for the answer {answer[:60]!r}; return a finite number")
        return float(value)

    @functools.cached_property
    def _function(self) -> Callable[..., Any] | None:
        function = _load(self.metric) if self.metric and isinstance(self.metric, str) else self.metric or None
        if function is not None and not (callable(function) and (_takes(function, 2) or _takes(function, 3))):
            raise UserError("--metric must be a function of (answer, expected), or of (answer, expected, row)")
        return function


def _have_same_capture(pattern: re.Pattern[str], answer: str, expected: str) -> bool:
    """An expected answer that does not match counts whole. Case matters unless the pattern ignores it."""

    def capture(text: str) -> str | None:
        last = next(reversed(list(pattern.finditer(text))), None)
        return last and next((group for group in last.groups() if group is not None), last[0]).strip()

    found, wanted = capture(answer), capture(expected) or expected
    fold = str.casefold if pattern.flags & re.IGNORECASE else str
    return found is not None and fold(found) == fold(wanted)


def _load(name: str) -> Any:
    place, _, attribute = name.rpartition(":")
    if not place:
        raise UserError(f"--metric={name} names no function; write FILE.py:NAME or MODULE:NAME")
    try:
        return runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
    except Exception as error:  # The user's code may raise anything.
        raise UserError(f"Cannot load {attribute} from {place} for --metric ({error!r}); check both names") from error


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # NaN and Infinity are Python's, and `int` refuses them.
    except (ValueError, RecursionError):
        return False
    return True
