"""The Python API: load a model, and generate for a list of prompts."""

import dataclasses
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..common.errors import UserError
from ..common.options import declared
from ..common.sizes import parse_size
from ..models.loading.options import ModelOptions
from ..models.weights.source import DEFAULT_MODEL
from .engine import Engine
from .memory.limits import EngineOptions
from .request import SamplingParams, Token, Update

# Raw text, token ids, or a conversation for the model's chat template.
type Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """The answer to one prompt.

    Attributes:
      tokens: The generated tokens, a final stop token included.
      prompt_tokens: With `SamplingParams.prompt_logprobs`, each token of the prompt but the first.
      finish_reason: `stop` or `length`.
    """

    text: str
    tokens: Sequence[Token]
    prompt_token_ids: Sequence[int]
    prompt_tokens: Sequence[Token] | None
    finish_reason: str

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class LLM:
    """A loaded model. `options` are the model and engine flags of `pagedmoe serve`. A size is bytes, or `"24GiB"`."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        **options: Any,
    ) -> None:
        given = {"model": model, **options}
        model_options, engine_options = _take(ModelOptions, given), _take(EngineOptions, given)
        if given:
            raise TypeError(f"LLM() got an unexpected keyword argument {next(iter(given))!r}")
        paths = {name: os.fspath(path) for name, path in (adapters or {}).items()}
        source = model_options.open()
        self._engine = Engine.load(source, model_options, engine_options, adapters=paths)

    @property
    def backend(self) -> str:
        """The kernels in use, and why if they are not the platform's best."""
        return str(self._engine.model.backend)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: str | Sequence[str | None] | None = None,
    ) -> list[Completion]:
        """Answers the prompts in one continuous batch. `params` and `adapter` are for all of them, or one for each."""
        given = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(given)
        if len(each) != len(given):
            raise UserError(f"There are {len(given)} prompts but {len(each)} SamplingParams; give one, or one for each")
        adapters = [adapter] * len(given) if adapter is None or isinstance(adapter, str) else adapter
        if len(adapters) != len(given):
            raise UserError(f"There are {len(given)} prompts but {len(adapters)} adapters; give one, or one for each")
        encoded = [self._encode(prompt, its) for prompt, its in zip(given, adapters, strict=True)]
        each = [
            dataclasses.replace(its, starts_text=True) if _is_chat(prompt) else its
            for prompt, its in zip(given, each, strict=True)
        ]
        return complete_all(self._engine, encoded, each, adapters)

    def _encode(self, prompt: Any, adapter: str | None) -> list[int]:
        tokenizer = self._engine.vocabulary_of(adapter).tokenizer
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        try:
            if _is_chat(prompt):
                return tokenizer.encode_chat(prompt)
            return [operator.index(token) for token in prompt]
        except (TypeError, KeyError) as error:
            raise UserError(
                "Give a list of prompts, each a string, a list of token ids or a list of messages"
            ) from error


def complete_all(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    params: Sequence[SamplingParams],
    adapters: Sequence[str | None] | None = None,
) -> list[Completion]:
    updates: list[list[Update]] = [[] for _ in prompts]
    answers = []
    try:
        for prompt, its_params, its_updates, adapter in zip(
            prompts, params, updates, adapters or [None] * len(prompts), strict=True
        ):
            answers.append(engine.submit(prompt, its_params, its_updates.append, adapter=adapter))
        while engine.busy:
            engine.step()
    finally:  # After a refused prompt or Ctrl-C, the next call starts with an empty queue.
        for answer in answers:
            engine.abort(answer)
    if error := next((steps[-1].error for steps in updates if steps[-1].error), None):
        raise UserError(error)
    return [
        Completion(
            text="".join(update.text for update in steps),
            tokens=[token for update in steps for token in update.tokens],
            prompt_token_ids=prompt,
            prompt_tokens=steps[0].prompt_logprobs,
            finish_reason=str(steps[-1].finish_reason),
        )
        for prompt, steps in zip(prompts, updates, strict=True)
    ]


def _is_chat(prompt: Any) -> bool:
    return len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _take[T](options: Callable[..., T], given: dict[str, Any]) -> T:
    """Removes from `given` the arguments that `options` declares."""
    values = {}
    for field, option in declared(options):
        if field.name in given:
            value = os.fspath(value) if isinstance(value := given.pop(field.name), os.PathLike) else value
            values[field.name] = parse_size(value) if option.size and isinstance(value, str) else value
    return options(**values)
