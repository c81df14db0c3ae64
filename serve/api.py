"""The Python API: load a model, and generate for a list of prompts."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from ..common.errors import UserError
from ..common.options import declared, typed
from ..common.suggestions import unexpected_argument
from ..models.loading.options import ModelOptions
from ..models.weights.source import DEFAULT_MODEL
from .adapters import AdapterOptions
from .engine import Engine
from .memory.limits import EngineOptions
from .questions import Completion, Prompt, Question, ReplyRules, answer_all, new_question, stream
from .request import SamplingParams
from .text.dialect import Dialect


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
        later = _take(AdapterOptions, given)
        if given:
            known = [field.name for each in (model_options, engine_options, later) for field, _ in declared(each)]
            raise unexpected_argument("LLM", next(iter(given)), [*known, "adapters"])
        if not isinstance(adapters or {}, Mapping):
            raise UserError("adapters must give each path a name, as in {'mine': 'runs/lora'}")
        paths = {name: os.fspath(path) for name, path in (adapters or {}).items()}
        self._source = model_options.open()
        self._loaded: Engine | None = Engine.load(
            self._source, model_options, engine_options, adapters=paths, later=later
        )
        self._dialects: dict[str | None, Dialect] = {}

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
        **rules: Any,
    ) -> list[Completion]:
        """Answers the prompts in one continuous batch. `params` and `adapter` are for all of them, or one for each.

        The other arguments are for all:
          chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
          schema: A JSON schema that each answer must fit.
          tools: Functions that the model may call, as OpenAI's chat API takes them.
          tool_choice: `auto`, `required`, `none`, or the name of the function to call.
        """
        given, kept = [prompts] if isinstance(prompts, str) else list(prompts), ReplyRules(**rules)
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(given)
        if len(each) != len(given):
            raise UserError(f"There are {len(given)} prompts but {len(each)} SamplingParams; give one, or one for each")
        adapters = [adapter] * len(given) if adapter is None or isinstance(adapter, str) else adapter
        if len(adapters) != len(given):
            raise UserError(f"There are {len(given)} prompts but {len(adapters)} adapters; give one, or one for each")
        return list(
            answer_all(self._engine, [self._question(*x, kept) for x in zip(given, each, adapters, strict=True)])
        )

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, adapter: str | None = None, **rules: Any
    ) -> Iterator[Completion]:
        """As `generate` for one prompt, but gives what each step adds. Closing the iterator ends the answer."""
        question = self._question(prompt, params or SamplingParams(), adapter, ReplyRules(**rules))
        self._engine.check(question.prompt, question.params)
        return stream(self._engine, question)

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Into the room that `max_loras` and `max_lora_rank` made."""
        self._engine.load_adapter(name, self._engine.read_adapter(name, os.fspath(path), self._source))

    def unload_adapter(self, name: str) -> None:
        self._engine.adapters.remove(name)
        self._dialects.pop(name, None)

    def close(self) -> None:
        """Frees the model's memory."""
        if self._loaded:
            self._loaded.close()
        self._loaded = None
        gc.collect()  # The model's modules refer to each other.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._loaded is None:
            raise UserError("This LLM has been closed; make a new one")
        return self._loaded

    def _question(self, prompt: Prompt, params: SamplingParams, adapter: str | None, rules: ReplyRules) -> Question:
        if not isinstance(params, SamplingParams):
            raise UserError(f"params is {params!r:.60}, but must be a SamplingParams")
        if adapter not in self._dialects:
            tokenizer = self._engine.vocabulary_of(adapter).tokenizer
            self._dialects[adapter] = Dialect(tokenizer, self._engine.model.architecture.vocabulary)
        return new_question(self._dialects[adapter], prompt, params, adapter, rules)


def complete_all(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    params: Sequence[SamplingParams],
    adapters: Sequence[str | None] | None = None,
) -> list[Completion]:
    """For prompts that are token ids."""
    given = zip(prompts, params, adapters or [None] * len(prompts), strict=True)
    return list(answer_all(engine, [Question(*each) for each in given]))


def _take[T](options: Callable[..., T], given: dict[str, Any]) -> T:
    """Removes from `given` the arguments that `options` declares."""
    own = [(field, option) for field, option in declared(options) if field.name in given]
    return options(**{field.name: typed(given.pop(field.name), field, option) for field, option in own})
