"""`/v1/completions`."""

from collections.abc import Iterable
from typing import Any

from ..request import Update
from ..text import Characters
from ..vocabulary import Vocabulary
from .engine_thread import Submission
from .grammar import as_grammar, requested_format
from .logprobs import LogprobWriter
from .protocol import CompletionRequest
from .replies import Order
from .service import Service

_DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's.


def prepare_completion(service: Service, body: bytes) -> Order:
    request = CompletionRequest.parse(body)
    model = service.models.find(request.model)
    given: Any = request.prompt
    prompts: list[Any] = given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]
    params = request.sampling_params(
        {"max_tokens": _DEFAULT_MAX_TOKENS, **service.sampling_defaults},
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
    )
    form = requested_format(request)
    new_constraint = None if form is None else service.grammars.compile(as_grammar(form)).copy
    submissions = service.submissions(request, prompts, request.add_special_tokens, params, new_constraint)
    writers = []
    for index, submission in enumerate(submissions):
        echo = prompts[index // request.n] if request.echo else ""
        if request.echo and (request.truncate_prompt_tokens or not isinstance(echo, str)):
            echo = service.engine.tokenizer.decode(submission.prompt, skip_special_tokens=params.skip_special_tokens)
        writers.append(_Choice(request, submission, echo, service.engine.vocabulary).write)
    return Order(
        request=request,
        model=model,
        id_prefix="cmpl",
        object_name="text_completion",
        submissions=submissions,
        writers=writers,
    )


class _Choice:
    def __init__(self, request: CompletionRequest, submission: Submission, echo: str, vocabulary: Vocabulary) -> None:
        self._submission = submission
        self._echo = echo  # Until the first update has taken it.
        self._logprobs = LogprobWriter(vocabulary, request.return_tokens_as_token_ids)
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
