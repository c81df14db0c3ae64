"""How each family marks its thinking, and a constraint that waits until the thinking is over."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from ..request import Constraint
from ..vocabulary import Vocabulary

# At the start, the model may open its thinking or go straight to the answer.
type Stage = Literal["start", "thinking", "answer"]


class Thinking(NamedTuple):
    opener: str  # A token, as is the closer.
    closer: str
    label: str = ""  # Follows the opener.

    def stage_after(self, prompt: str) -> Stage:
        """A template turns thinking off by closing it, and forces it by opening it."""
        end = prompt.rstrip()
        return (
            "thinking" if end.endswith(self.opener + self.label) else "answer" if end.endswith(self.closer) else "start"
        )


THINKING_FORMATS = {"gemma4": Thinking("<|channel>", "<channel|>", "thought"), "qwen3": Thinking("<think>", "</think>")}


def find_thinking(vocabulary: Vocabulary) -> Thinking | None:
    known = vocabulary.added
    return next((form for form in THINKING_FORMATS.values() if form.opener in known and form.closer in known), None)


class AfterThinking:
    """A `Constraint` that leaves the thinking free, but for ending the turn, and applies `answer` to what follows."""

    def __init__(self, answer: Constraint, thinking: Thinking, stage: Stage, vocabulary: Vocabulary) -> None:
        self._answer = answer
        self._stage = stage
        self._opener, self._closer = vocabulary.added[thinking.opener], vocabulary.added[thinking.closer]
        self._stop_ids = vocabulary.tokenizer.stop_ids

    def fill_mask(self, mask: np.ndarray) -> None:
        if self._stage == "thinking":
            mask &= ~_bits(self._stop_ids, len(mask))
        else:
            self._answer.fill_mask(mask)
        if self._stage == "start":
            mask |= _bits([self._opener], len(mask))

    def accept(self, token: int) -> None:
        if self._stage == "thinking":
            self._stage = "answer" if token == self._closer else "thinking"
        elif self._stage == "start" and token == self._opener:
            self._stage = "thinking"
        else:
            self._stage = "answer"
            self._answer.accept(token)


def _bits(tokens: Iterable[int], words: int) -> np.ndarray:
    bits = np.zeros(words, np.uint32)
    for token in tokens:
        bits[token // 32 : token // 32 + 1] |= 1 << token % 32
    return bits.view(np.int32)
