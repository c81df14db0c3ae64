"""What the endpoints share: the engine, and all that is worked out once about its model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...models.config import Config
from ...models.source import ModelSource
from ...paging.errors import UserError
from ..engine import Engine
from ..request import Constraint, SamplingParams
from .engine_thread import EngineThread, Submission
from .grammar import Grammars
from .metrics import Metrics
from .protocol import GenerationRequest
from .served_models import ServedModels
from .thinking import find_thinking
from .tool_calls import find_tool_format

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_names: Sequence[str] = ()  # By default, the model's name as the user gave it.
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    max_body_bytes: int = 16 * 2**20
    max_queued_requests: int = 1024
    generation_config: bool = True


class Service:
    def __init__(self, engine: Engine, source: ModelSource, options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        self.models = ServedModels(
            options.served_model_names or [source.name], source.name, engine.limits.max_model_len, engine.adapters
        )
        self.metrics = Metrics(engine, self.models.base)
        self.thread = EngineThread(engine, self.metrics, options.max_queued_requests)
        self.grammars = Grammars(engine.vocabulary, min(engine.tokenizer.size, engine.model.architecture.vocabulary))
        self.tool_format = find_tool_format(engine.vocabulary)
        self.thinking = find_thinking(engine.vocabulary)
        self.sampling_defaults = _sampling_defaults(source) if options.generation_config else {}

    def submissions(
        self,
        request: GenerationRequest,
        prompts: Sequence[str | list[int]],
        add_special_tokens: bool,
        params: SamplingParams,
        new_constraint: Callable[[], Constraint] | None,
    ) -> list[Submission]:
        """`request.n` for each prompt, checked. As in vLLM, a prompt's answers have consecutive seeds."""
        if len(prompts) * request.n > self.thread.capacity:
            raise UserError(
                f"The request asks for {len(prompts) * request.n} answers, but the batch and the queue "
                f"(--max_queued_requests) hold {self.thread.capacity}; split it"
            )
        encode, submissions = self.engine.tokenizer.encode, []
        adapter = self.models.adapter(request.model)
        for prompt in prompts:
            if isinstance(prompt, str) and request.truncate_prompt_tokens is None:
                self._refuse_if_far_too_long(prompt)
            ids = encode(prompt, add_special_tokens=add_special_tokens) if isinstance(prompt, str) else prompt
            ids = ids[-(request.truncate_prompt_tokens or 0) :]
            self.engine.check(ids, params)
            for index in range(request.n):
                seeded = params if params.seed is None else dataclasses.replace(params, seed=params.seed + index)
                submissions.append(Submission(ids, seeded, new_constraint() if new_constraint else None, adapter))
        return submissions

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Judges by its start. Making a list of millions of ids would hold the GIL, and stall every stream."""
        limit = self.engine.limits.max_model_len
        length = 16 * limit
        while length < len(text):
            if len(self.engine.tokenizer.encode(text[:length])) > 2 * limit:
                raise UserError(
                    f"This model's maximum context length is {limit} tokens, but the prompt has more than twice as "
                    "many; shorten it"
                )
            length *= 2


def _sampling_defaults(source: ModelSource) -> Mapping[str, Any]:
    if source.folder is None:
        return {}
    config = Config.read(source.folder / "generation_config.json", optional=True)
    defaults = {name: config.values[name] for name in _MODEL_DEFAULTS if config.values.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except (UserError, TypeError) as error:
        raise UserError(f"In {config.origin}: {error}; correct it, or add --nogeneration_config") from error
    return defaults
