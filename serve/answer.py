"""One request inside the engine: its tokens so far, its text, and when it ends."""

import secrets
import time
from collections.abc import Sequence

import numpy as np

from ..common.errors import UserError
from .request import Constraint, FinishReason, Listener, SamplingParams, Token, Update
from .schedule.scheduler import Job
from .schedule.speculation import PromptLookup
from .text.stream import TextStream
from .text.vocabulary import Vocabulary


class Answer:
    def __init__(
        self,
        job: Job,
        params: SamplingParams,
        vocabulary: Vocabulary,
        listener: Listener,
        constraint: Constraint | None,
        adapter_place: int,
    ) -> None:
        self.adapter_place = adapter_place
        self.job = job
        self.params = params
        self.listener = listener
        self.constraint = constraint
        self.prompt_length = len(job.tokens)
        self.seed = divmod((secrets.randbits(64) if params.seed is None else int(params.seed)) % 2**64, 2**32)
        self.lookup = PromptLookup()
        self.prompt_logprobs: list[Token] = []
        self.scored = 0 if params.prompt_logprobs is not None else self.prompt_length - 1  # Prompt positions, so far.
        self.submitted_at = time.monotonic()
        self.started_at: float | None = None
        self.error: str | None = None
        self._constraint_failed = False
        tokenizer = vocabulary.tokenizer
        self._stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else tokenizer.stop_ids)
        self._valid_ids = tokenizer.size
        self._text = TextStream(vocabulary, params)

    @property
    def generated(self) -> int:
        return len(self.job.tokens) - self.prompt_length

    @property
    def masked(self) -> bool:
        """Its next token has a mask, which the tokens after a draft would not."""
        return self.constraint is not None or self.generated < self.params.min_tokens

    def fill_mask(self, mask: np.ndarray, position: int) -> None:
        """Limits the answer's token at `position`."""
        if self.constraint is not None:
            try:
                self.constraint.fill_mask(mask)
            except UserError as error:
                self.error, self._constraint_failed = str(error), True
        if position < self.params.min_tokens:
            bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
            bits[[token for token in self._stop_ids if token < len(bits)]] = 0
            if bits[: self._valid_ids].any():  # A grammar that has ended wins over `min_tokens`.
                mask[:] = np.packbits(bits, bitorder="little").view(np.int32)

    def penalty_counts(self, vocabulary: int) -> np.ndarray:
        """Its row of `SamplerState.counts`."""
        prompt, answer = np.split(np.array(self.job.tokens), [self.prompt_length])
        counts = 2 * np.bincount(answer, minlength=vocabulary) + (np.bincount(prompt, minlength=vocabulary) > 0)
        return counts.astype(np.int32)

    def advance(self, sampled: Sequence[Token]) -> Update:
        """Takes a step's tokens, up to the one that ends the answer. Call it before the job gets them."""
        room = self.job.max_length - len(self.job.tokens)
        tokens: list[Token] = []
        text, stop = "", None
        for token in sampled[:room]:
            self._check(token)
            if self.error:
                break
            tokens.append(token)
            if token.id in self._stop_ids:
                stop = token.id
                break
            text += self._text.add(token.id, may_stop=self.generated + len(tokens) >= self.params.min_tokens)
            if (stop := self._text.stop_string) is not None:
                break
        reason: FinishReason | None = None
        if self.error or stop is not None or len(tokens) == room:
            text += self._text.finish()
            stop = self._text.stop_string or stop
            reason = "error" if self.error else "length" if stop is None else "stop"
        return Update(
            tokens=tokens,
            text=text,
            prompt_logprobs=self.prompt_logprobs
            if self.params.prompt_logprobs is not None and not self.generated
            else None,
            cached_tokens=self.job.cached_tokens or 0,
            queued_seconds=(self.started_at or self.submitted_at) - self.submitted_at,
            finish_reason=reason,
            stop_reason=stop,
            error=self.error,
            constraint_failed=self._constraint_failed,
        )

    def _check(self, token: Token) -> None:
        if np.isnan(token.logprob):
            self.error = "The model's logits are not finite; its weights or its adapter may be damaged"
        elif self.constraint is not None and not self.error:
            try:
                self.constraint.accept(token.id)
            except UserError as error:
                self.error, self._constraint_failed = str(error), True


def waiting_for_masks(running: Sequence[Answer]) -> set[Job]:
    """The jobs that must sit the next step out, so that a slow grammar holds up only its own answers."""
    constraints = {answer.job: answer.constraint for answer in running if answer.constraint is not None}
    for wait in (False, True):  # All are under way before the first is waited for.
        for constraint in constraints.values():
            constraint.poll(wait)
    late = {job for job, constraint in constraints.items() if not constraint.ready}
    if late and len(late) == len(running):  # The step may be empty, and its caller would spin.
        time.sleep(0.001)
    return late
