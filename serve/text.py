"""Token ids to text as they arrive: whole characters only, and nothing that may turn out to be a stop string."""

from collections.abc import Sequence

from ..models.tokenizer import Tokenizer
from .request import SamplingParams

_CONTEXT_TOKENS = 8  # Enough of the prompt for a decoder to know whether the answer's first space is one.


def held_back(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that begins one of the `markers` without completing it."""
    longest = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return len(text) - start
    return 0


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._params = params
        context = [token for token in prompt[-_CONTEXT_TOKENS:] if token < tokenizer.size]
        if tokenizer.decode(context).endswith("\ufffd"):  # The stream would repeat a context that it cannot finish.
            context = []
        self._decoder = tokenizer.compiled.decode_stream(context, skip_special_tokens=params.skip_special_tokens)
        self._undecoded: list[int] = []
        self._held = ""
        self.stop_string: str | None = None  # Once one has been met.

    def add(self, token: int, may_stop: bool = True) -> str:
        """The text that is now certain."""
        self._undecoded.append(token)
        piece = self._decoder.step(token)
        if not piece:
            return ""
        self._undecoded.clear()
        return self._release(piece, may_stop)

    def finish(self) -> str:
        """The text held back, with U+FFFD for a character that was cut short."""
        if self.stop_string is not None:
            return ""
        rest = self._tokenizer.decode(self._undecoded, skip_special_tokens=self._params.skip_special_tokens)
        return self._release(rest, may_stop=True) + self._held

    def _release(self, piece: str, may_stop: bool) -> str:
        text, stops = self._held + piece, self._params.stop
        # The first to be completed wins, so that the result does not depend on how the text was cut into tokens.
        found = [(start + len(stop), start, stop) for stop in stops if may_stop and (start := text.find(stop)) >= 0]
        if found:
            end, start, self.stop_string = min(found)
            self._held = ""
            return text[: end if self._params.include_stop_str_in_output else start]
        certain = len(text) - held_back(text, stops)
        self._held = text[certain:]
        return text[:certain]
