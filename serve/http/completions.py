"""`/v1/completions`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from ..request import Update
from ..request_limits import MAX_REPEATED_LENGTH, check_count
from ..text.grammar import Grammar, as_grammar
from ..text.stream import Characters
from ..text.vocabulary import Vocabulary
from .choices import Choices, ChoiceWriter
from .formats import requested_format
from .logprobs import LogprobWriter
from .order import Order, Reply
from .protocol import CompletionRequest
from .reader import Reader

_DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's.


def prepare_completion(reader: Reader, request: CompletionRequest) -> Order:
    tokenizer = reader.dialect(request.model).tokenizer
    given: Any = request.prompt
    prompts: list[Any] = given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]
    params = request.sampling_params(
        {"max_tokens": _DEFAULT_MAX_TOKENS, **reader.sampling_defaults},
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
    )
    form, encoded = requested_format(request), reader.encode(request, prompts, request.add_special_tokens)
    echoes = prompts if request.echo else [""] * len(prompts)
    if request.echo and (request.truncate_prompt_tokens or not isinstance(prompts[0], str)):
        echoes = [tokenizer.decode(ids, skip_special_tokens=params.skip_special_tokens) for ids in encoded]
    check_count("characters to echo", request.n * sum(map(len, echoes)), MAX_REPEATED_LENGTH)
    return Order(
        model=reader.models.find(request.model),
        prompts=encoded,
        params=params,
        grammar=None if form is None else Grammar(as_grammar(form)),
        options=request.reply_options(),
        style=_CompletionStyle(echoes),
    )


@dataclasses.dataclass(frozen=True)
class _CompletionStyle:
    echoes: Sequence[str]  # For each prompt.

    def reply(self, order: Order, vocabulary: Vocabulary) -> Reply:
        def writer(index: int) -> ChoiceWriter:
            return _TextChoice(order, index, self.echoes[index // order.options.n], vocabulary).write

        return Choices(order, "cmpl", "text_completion", writer)


class _TextChoice:
    def __init__(self, order: Order, index: int, echo: str, vocabulary: Vocabulary) -> None:
        self._submission = submission = order.submission(index)
        self._echo = echo  # Until the first update has taken it.
        self._logprobs = LogprobWriter(vocabulary, order.options.return_tokens_as_token_ids)
        self._characters = Characters(vocabulary, submission.params)
        self._offset = 0

    def write(self, update: Update) -> dict[str, Any]:
        echo, self._echo = self._echo, ""
        if self._submission.params.logprobs is None:
            return {"text": echo + update.text, "logprobs": None}
        first, offsets = None, []
        if update.prompt_logprobs is not None:
            first = self._submission.prompt[0]
            offsets = [min(offset, len(echo)) for offset in self._offsets(self._submission.prompt)]
            self._characters.finish()
            self._offset = len(echo)
        offsets += self._offsets(token.id for token in update.tokens)
        logprobs = self._logprobs.for_completion(first, [*(update.prompt_logprobs or ()), *update.tokens], offsets)
        return {"text": echo + update.text, "logprobs": logprobs}

    def _offsets(self, tokens: Iterable[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._characters.add(token))
        return offsets
