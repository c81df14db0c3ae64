"""A request that has been read: all that the server's own process needs to answer it, and nothing costly to receive."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from ..request import SamplingParams, Update
from ..text.grammar import Grammar
from ..text.vocabulary import Vocabulary
from .errors import ApiError
from .protocol import ReplyOptions
from .reader import TokenIds


class Reply(Protocol):
    """Writes the response to one order: either `whole`, or as the server-sent events of the other methods."""

    def whole(self, updates: Sequence[Sequence[Update]]) -> bytes:
        """From the updates of each answer."""
        ...

    def events(self, index: int, update: Update) -> Iterable[bytes]: ...

    def ending(self) -> Iterable[bytes]: ...

    def failure(self, error: ApiError) -> Iterable[bytes]:
        """In place of the `ending`."""
        ...


class Style(Protocol):
    """What an endpoint keeps of the request to write its reply."""

    def reply(self, order: "Order", vocabulary: Vocabulary) -> Reply: ...


class Submission(NamedTuple):
    """One answer to generate."""

    prompt: TokenIds
    params: SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    model: str
    prompts: Sequence[TokenIds]
    params: SamplingParams
    grammar: Grammar | None
    options: ReplyOptions
    style: Style

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.options.n

    def submission(self, index: int) -> Submission:
        """As in vLLM, a prompt's answers have consecutive seeds."""
        prompt, place = divmod(index, self.options.n)
        params = copy.copy(self.params)  # `dataclasses.replace` would check every bias again.
        if params.seed is not None:
            object.__setattr__(params, "seed", params.seed + place)
        return Submission(self.prompts[prompt], params)
