"""Token ids to text as they arrive: whole characters only, and nothing that may turn out to be a stop string."""

import codecs
from collections.abc import Sequence

from ..request import SamplingParams
from .vocabulary import Vocabulary


def held_back(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that begins one of the `markers` without completing it."""
    longest = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        if any(len(text) - start < len(marker) and marker.startswith(text[start:]) for marker in markers):
            return len(text) - start
    return 0


class Characters:
    """Decodes one token at a time. Bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, vocabulary: Vocabulary, params: SamplingParams) -> None:
        self._vocabulary = vocabulary
        kept = {vocabulary.added.get(text) for text in params.keep_special_tokens}
        self._skips = lambda token: params.skip_special_tokens and token in vocabulary.special and token not in kept
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        """The characters that it completes."""
        return "" if self._skips(token) else self._decoder.decode(self._vocabulary.bytes_of(token))

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


class TextStream:
    def __init__(self, vocabulary: Vocabulary, params: SamplingParams) -> None:
        self._characters = Characters(vocabulary, params)
        self._params = params
        self._held = ""
        self._opening = vocabulary.opening if params.starts_text else ""  # Until some text has come.
        self.stop_string: str | None = None  # Once one has been met.

    def add(self, token: int, may_stop: bool = True) -> str:
        """The text that is now certain."""
        return self._release(self._characters.add(token), may_stop)

    def finish(self) -> str:
        """The text held back, with U+FFFD for a character that was cut short."""
        if self.stop_string is not None:
            return ""
        return self._release(self._characters.finish(), may_stop=True) + self._held

    def _release(self, piece: str, may_stop: bool) -> str:
        if piece:
            piece, self._opening = piece.removeprefix(self._opening), ""
        text, stops = self._held + piece, self._params.stop
        # The first to be completed wins, so that the result does not depend on how the text was cut into tokens.
        starts = ((text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in stops if may_stop)
        if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.stop_string = min(found)
            self._held = ""
            return text[: end if self._params.include_stop_str_in_output else start]
        certain = len(text) - held_back(text, stops)
        self._held = text[certain:]
        return text[:certain]
