"""How each family marks its thinking, and a constraint that waits until the thinking is over."""

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ..vocabulary import Vocabulary

if TYPE_CHECKING:
    from .grammar import Matcher

# At the start, the model may open its thinking or go straight to the answer.
type Stage = Literal["start", "thinking", "answer"]

_BLANK_LINE = "\n\n"


class Thinking(NamedTuple):
    opener: str  # A token, as is the closer.
    closer: str
    label: str = ""  # Follows the opener.
    anywhere: bool = False  # Its markers are never text, so a thought may also follow the start of the answer.

    def stage_after(self, prompt: str) -> Stage:
        """A template turns thinking off by closing it, and forces it by opening it."""
        end = prompt.rstrip()
        return (
            "thinking" if end.endswith(self.opener + self.label) else "answer" if end.endswith(self.closer) else "start"
        )


THINKING_FORMATS = {
    "gemma4": Thinking("<|channel>", "<channel|>", "thought", anywhere=True),
    "qwen3": Thinking("<think>", "</think>"),
}


def find_thinking(vocabulary: Vocabulary) -> Thinking | None:
    known = vocabulary.added
    return next((form for form in THINKING_FORMATS.values() if form.opener in known and form.closer in known), None)


class AfterThinking:
    """Leaves the thinking free, but for ending the turn, and applies `answer` to what follows it and a blank line."""

    def __init__(
        self, answer: "Matcher", thinking: Thinking, stage: Stage, vocabulary: Vocabulary, call_opener: str | None
    ) -> None:
        self._answer = answer
        self._stage = stage
        self._opener, self._closer = vocabulary.added[thinking.opener], vocabulary.added[thinking.closer]
        self._call_opener = vocabulary.added.get(call_opener or "")
        self._stop_ids = vocabulary.tokenizer.stop_ids
        self._newlines = _newline_tokens(vocabulary)
        self._gap = 0  # The newlines that may still come before the answer.

    def copy(self) -> "AfterThinking":
        other = copy.copy(self)
        other._answer = self._answer.copy()
        return other

    def fill_mask(self, mask: np.ndarray) -> None:
        if self._stage == "thinking":
            mask &= ~_bits(self._stop_ids, len(mask))
        else:
            self._answer.fill_mask(mask)
        if self._stage == "start":
            mask |= _bits([self._opener], len(mask))
        elif self._gap:
            mask |= _bits([token for token, count in self._newlines.items() if count <= self._gap], len(mask))

    def accept(self, token: int) -> None:
        if self._stage == "thinking" and token != self._call_opener:
            if token == self._closer:
                self._stage, self._gap = "answer", len(_BLANK_LINE)
        elif self._stage == "start" and token == self._opener:
            self._stage = "thinking"
        elif 0 < self._newlines.get(token, 0) <= self._gap:
            self._gap -= self._newlines[token]
        else:
            self._stage, self._gap = "answer", 0
            self._answer.accept(token)


def _newline_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    """The tokens that spell a blank line or half of one, each with its count of newlines."""
    encode = vocabulary.tokenizer.encode
    tokens = {token for text in (_BLANK_LINE[0], _BLANK_LINE) for token in encode(text, add_special_tokens=False)}
    return {token: len(piece) for token in tokens if set(piece := vocabulary.bytes_of(token)) == set(b"\n")}


def _bits(tokens: Iterable[int], words: int) -> np.ndarray:
    bits = np.zeros(words, np.uint32)
    for token in tokens:
        bits[token // 32 : token // 32 + 1] |= 1 << token % 32
    return bits.view(np.int32)
