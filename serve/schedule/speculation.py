"""Prompt-lookup speculation: guess that text which has begun to repeat goes on as it did before."""

from collections.abc import Sequence

_LENGTHS = (4, 3, 2)


class PromptLookup:
    """An index of one growing sequence."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}  # The position after each n-gram's latest occurrence.
        self._indexed = 0

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        """`count` tokens, or none if the last few have not occurred before."""
        for end in range(self._indexed, len(tokens)):
            self._follows.update((tuple(tokens[end - length : end]), end) for length in _LENGTHS if length <= end)
        self._indexed = len(tokens)
        for length in _LENGTHS:
            if start := self._follows.get(tuple(tokens[-length:])):
                return [tokens[start + index % (len(tokens) - start)] for index in range(count)]
        return []
