"""A request that has been read: all that the server's own process needs to answer it, and nothing costly to receive."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..request import SamplingParams, Update
from ..text.grammar import Grammar
from ..text.vocabulary import Vocabulary
from .protocol import ReplyOptions
from .reader import TokenIds

# Turns each update of one answer into the fields of a choice that are its endpoint's own.
type ChoiceWriter = Callable[[Update], dict[str, Any]]


class Style(Protocol):
    """How an endpoint writes its reply."""

    @property
    def id_prefix(self) -> str: ...

    @property
    def object_name(self) -> str: ...

    def writer(self, order: "Order", index: int, vocabulary: Vocabulary) -> ChoiceWriter: ...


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
