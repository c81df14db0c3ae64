"""What a worker knows of the served model, to turn a body into an `Order`. None of it needs the engine."""

import array
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...common.errors import UserError
from ...models.hf.tokenizer import Tokenizer
from ..request_limits import MAX_PROMPTS, MAX_REPEATED_LENGTH, MAX_TOKENS, check_count
from ..text.dialect import Dialect
from .errors import ApiError
from .protocol import GenerationRequest, RequestBody
from .served_models import ServedModels

type TokenIds = array.array[int]  # Passes between processes as one block.


@dataclasses.dataclass(kw_only=True)
class Reader:
    models: ServedModels
    tokenizers: Mapping[str | None, Tokenizer]  # By the name of an adapter, or None for the model itself.
    sampling_defaults: Mapping[str, Any]
    template_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    model_ids: int  # The size of the model's vocabulary.
    max_model_len: int
    capacity: int  # The answers that the batch and the queue hold.
    _dialects: dict[Tokenizer, Dialect] = dataclasses.field(default_factory=dict)

    def dialect(self, model: str | None) -> Dialect:
        tokenizer = self.tokenizers[self.models.adapter(model)]
        if tokenizer not in self._dialects:
            self._dialects[tokenizer] = Dialect(tokenizer, self.model_ids)
        return self._dialects[tokenizer]

    def encode(
        self, request: GenerationRequest, prompts: Sequence[str | list[int]], add_special_tokens: bool
    ) -> list[TokenIds]:
        check_count("prompts", len(prompts), MAX_PROMPTS)
        if len(prompts) * request.n > self.capacity:
            raise UserError(
                f"The request asks for {len(prompts) * request.n} answers, but the batch and the queue "
                f"(--max_queued_requests) hold {self.capacity}; split it"
            )
        tokenizer, encoded, total = self.dialect(request.model).tokenizer, [], 0
        for prompt in prompts:
            if isinstance(prompt, str):
                if request.truncate_prompt_tokens is None:
                    self._refuse_if_far_too_long(tokenizer, prompt)
                prompt = tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            check_count("tokens", total := total + len(prompt), MAX_TOKENS)
            ids = prompt[-(request.truncate_prompt_tokens or 0) :]
            if len(ids) > self.max_model_len:
                raise self._too_long(f"{len(ids)} tokens")
            check_ids("prompt", ids, self.model_ids)
            encoded.append(array.array("i", ids))
        if request.return_token_ids:
            check_count("prompt tokens to return", request.n * sum(map(len, encoded)), MAX_REPEATED_LENGTH)
        return encoded

    def _refuse_if_far_too_long(self, tokenizer: Tokenizer, text: str) -> None:
        """Judges by its start, to say so before the whole text has used up the request's time."""
        length = 16 * self.max_model_len
        while length < len(text):
            if len(tokenizer.encode(text[:length])) > 2 * self.max_model_len:
                raise self._too_long("more than twice as many")
            length *= 2

    def _too_long(self, count: str) -> ApiError:
        """Agents shorten their history when they see this code, or these first words."""
        message = f"This model's maximum context length is {self.max_model_len} tokens, but the prompt has {count}"
        return ApiError(400, f"{message}; shorten it", code="context_length_exceeded")


def read[R: RequestBody, T](
    reader: Reader, state: object, kind: type[R], handle: Callable[[Reader, R], T], body: bytes
) -> tuple[T, list[str]]:
    """A worker's job for a request. Returns what `handle` made of it, and the fields that were ignored."""
    request, ignored = kind.parse(body)
    return handle(reader, request), ignored


def check_ids(name: str, ids: Sequence[int], size: int) -> None:
    if outside := [token for token in (min(ids, default=0), max(ids, default=0)) if not 0 <= token < size]:
        raise UserError(f"{name} has the token id {outside[0]}, but ids go from 0 to {size - 1}")
