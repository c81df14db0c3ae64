"""Log-probabilities in the forms of the two endpoints."""

from collections.abc import Sequence
from typing import Any

from ..request import Token
from ..text.vocabulary import Vocabulary

_FLOOR = -9999.0  # JSON has no minus infinity. This is OpenAI's stand-in.


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, as_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._as_ids = as_ids

    def for_chat(self, tokens: Sequence[Token]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": self.name(token),
                "logprob": _finite(logprob),
                "bytes": [*self._vocabulary.bytes_of(token)],
            }

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
            for token in tokens
        ]
        return {"content": content}

    def for_completion(self, first: int | None, tokens: Sequence[Token], offsets: Sequence[int]) -> dict[str, Any]:
        """`first` is the token that begins an echoed prompt, which nothing predicts."""
        unscored = [] if first is None else [first]
        return {
            "tokens": [self.name(token) for token in [*unscored, *(token.id for token in tokens)]],
            "token_logprobs": [None] * len(unscored) + [_finite(token.logprob) for token in tokens],
            "top_logprobs": [None] * len(unscored) + [self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def name(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it, so that two such tokens have two names."""
        if self._as_ids:
            return f"token_id:{token}"
        piece = self._vocabulary.bytes_of(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _top(self, token: Token) -> dict[str, float]:
        """The alternatives and the token itself. Of two tokens with one name, the likelier counts."""
        top: dict[str, float] = {}
        for other, logprob in (*token.alternatives, (token.id, token.logprob)):
            top.setdefault(self.name(other), _finite(logprob))
        return top


def _finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR
