"""What a caller asks of the engine, and what it gets back."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from ..common.errors import UserError

MAX_ALTERNATIVES = 20

type FinishReason = Literal["stop", "length", "error"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate for one prompt. Names and meanings are vLLM's.

    Attributes:
      max_tokens: None generates up to the length limit. 0 only reads the prompt.
      min_tokens: No stop token is chosen, and no stop string counts, before this many.
      temperature: 0 takes the likeliest token.
      top_k: 0 or -1 keeps the whole vocabulary.
      repetition_penalty: Applies to tokens of the prompt and the answer; the other two, to those of the answer.
      seed: None draws one.
      stop: Text that ends the answer and is left out of it.
      keep_special_tokens: Those that stay in the text in spite of `skip_special_tokens`. vLLM has no such setting.
      starts_text: The answer is a text of its own, as in a chat, and does not continue the prompt's. It then loses
        the space that a tokenizer such as Mixtral's puts before a text's first word. vLLM has no such setting.
      logprobs: If set, each token comes with this many of the likeliest alternatives.
      prompt_logprobs: The same for the prompt's tokens.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    keep_special_tokens: Sequence[str] = ()
    starts_text: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for name in ("stop", "keep_special_tokens", "stop_token_ids"):  # vLLM takes None for none.
            given = getattr(self, name)
            is_one = isinstance(given, str) or not isinstance(given, Iterable)
            object.__setattr__(self, name, () if given is None else (given,) if is_one else tuple(given))
        object.__setattr__(self, "logit_bias", self.logit_bias or {})
        self._check_types()
        ranges = {
            "max_tokens": (0, math.inf),
            "min_tokens": (0, math.inf if self.max_tokens is None else self.max_tokens),
            "temperature": (0, 10_000),
            "top_k": (-1, math.inf),
            "top_p": (0, 1),
            "min_p": (0, 1),
            "presence_penalty": (-2, 2),
            "frequency_penalty": (-2, 2),
            "repetition_penalty": (0.001, 1000),
            "logprobs": (0, MAX_ALTERNATIVES),
            "prompt_logprobs": (0, MAX_ALTERNATIVES),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{name} is {value}, but must be {allowed}")
        for token, bias in self.logit_bias.items():
            if not -100 <= bias <= 100:
                raise UserError(f"logit_bias for token {token} is {bias}, but must be from -100 to 100")
        if "" in self.stop:
            raise UserError("stop has an empty string; remove it")

    def _check_types(self) -> None:
        """A fraction where a count belongs would otherwise fail inside a step, for the whole batch."""
        counts = ("max_tokens", "min_tokens", "top_k", "seed", "logprobs", "prompt_logprobs")
        whole = {name: [value] for name in counts if (value := getattr(self, name)) is not None}
        for name, values in (whole | {"logit_bias": self.logit_bias, "stop_token_ids": self.stop_token_ids}).items():
            if wrong := [value for value in values if not isinstance(value, numbers.Integral)]:
                raise UserError(f"{name} has {wrong[0]!r} where it needs a whole number")
        if not all(isinstance(stop, str) for stop in self.stop):
            raise UserError("stop must hold strings; give token ids to stop_token_ids")
        if not all(isinstance(token, str) for token in self.keep_special_tokens):
            raise UserError("keep_special_tokens must hold the tokens' texts, such as '<think>'")

    @property
    def penalised(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)


class Constraint(Protocol):
    """Limits the tokens of one answer, as a grammar does. A `UserError` from it fails that answer alone."""

    @property
    def ready(self) -> bool:
        """Whether `fill_mask` would return at once. It changes only in the methods below."""
        ...

    def poll(self, wait: bool) -> None:
        """Sets the next mask under way, and takes it if it has come. `wait` allows it a few milliseconds for that."""
        ...

    def fill_mask(self, mask: np.ndarray) -> None:
        """Clears bit `i % 32` of `mask[i // 32]` for each token i that may not come next. It gets int32 ones."""
        ...

    def accept(self, token: int) -> None: ...


class Token(NamedTuple):
    """Log-probabilities are the model's own, before temperature, penalties, bias and masks."""

    id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # Likeliest first.


@dataclasses.dataclass(frozen=True)
class Update:
    """What one step added to an answer. The last update has a `finish_reason`."""

    tokens: Sequence[Token] = ()  # A final stop token is among them, but not in `text`.
    text: str = ""  # It lags `tokens` while a character or a stop string may be incomplete.
    prompt_logprobs: Sequence[Token] | None = None  # In the first update, if asked: each prompt token but the first.
    cached_tokens: int = 0  # Of the prompt, found in the prefix cache.
    queued_seconds: float = 0.0  # From `submit` to its first step.
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The stop string or token.
    error: str | None = None
    constraint_failed: bool = False  # The error is the request's own, not the model's.


type Listener = Callable[[Update], None]
