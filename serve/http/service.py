"""What the routes share: the engine on its thread, and the workers that read requests for it."""

import asyncio
import dataclasses
import logging
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...common.errors import UserError
from ...common.options import SERVER, template_variables
from ...models.hf.config import Config
from ...models.weights.source import ModelSource
from ..adapters import ADAPTERS
from ..engine import Engine
from ..request import SamplingParams
from ..text.grammar import Grammar
from .engine_thread import EngineThread, Generation
from .fields import IgnoredFields
from .masks import Masks
from .metrics import Metrics
from .order import Order
from .protocol import RequestBody
from .reader import Reader, read
from .served_models import ServedModels
from .warming import warm_up
from .workers import Allowance, Workers

_log = logging.getLogger(__name__)

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_READERS = 16  # Requests that are read at once.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: Sequence[str] = SERVER.option((), "The model's names in the API. Default: --model.")
    api_key: str | None = SERVER.option(None, "The key that clients must send. Default: $PAGEDMOE_API_KEY.")
    allowed_origins: Sequence[str] = SERVER.option((), "The web origins whose pages may call the API.")
    default_chat_template_kwargs: str | None = SERVER.option(
        None, """Variables for the chat template that a request need not set, such as '{"enable_thinking": false}'."""
    )
    adapter_dir: str | None = ADAPTERS.option(None, "Let clients load the adapters in this folder, and unload any.")
    response_store_size: int = SERVER.option(64 * 2**20, "Memory for what previous_response_id may name.", size=True)
    max_body_size: int = SERVER.option(16 * 2**20, "The largest request body.", size=True)
    max_queued_requests: int = SERVER.option(1024, "The most answers that wait beyond --max_num_seqs.", least=0)
    generation_config: bool = SERVER.option(True, "Take sampling defaults from the model's generation_config.json.")
    request_cpu_seconds: float = SERVER.option(
        Allowance.seconds, "The most processor time to read one request and compile its grammar.", least=0.01, most=3600
    )
    request_memory: int = SERVER.option(Allowance.memory, "The most memory for the same work.", size=True)
    # Kubernetes kills a process 30 s after SIGTERM.
    shutdown_seconds: float = SERVER.option(25.0, "How long open requests may go on after SIGTERM or Ctrl-C.", least=0)

    def __post_init__(self) -> None:
        _ = self.template_defaults
        if self.adapter_dir is not None and not os.path.isdir(os.path.expanduser(self.adapter_dir)):
            raise UserError(f"--adapter_dir={self.adapter_dir} is not a folder; make it, or correct the path")

    @property
    def template_defaults(self) -> dict[str, Any]:
        return template_variables(self.default_chat_template_kwargs, "default_chat_template_kwargs")

    @property
    def allowance(self) -> Allowance:
        return Allowance(self.request_cpu_seconds, self.request_memory)


class Service:
    def __init__(self, engine: Engine, source: ModelSource, options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        self._source = source
        self.models = ServedModels(
            options.served_model_name or [source.name], source.name, engine.limits.max_model_len, [*engine.adapters]
        )
        self.metrics = Metrics(engine, self.models.base, lambda: self.thread.held_back)
        self.thread = EngineThread(engine, self.metrics, options.max_queued_requests)
        self.sampling_defaults = _sampling_defaults(source) if options.generation_config else {}
        self._workers = self._new_workers(self.models)
        self._changing = asyncio.Lock()  # The adapters.
        self._waiters = ThreadPoolExecutor(_READERS, "reader")
        self._grammar_places = asyncio.Semaphore(2 * self.thread.lanes)  # Each is a process.
        self._ignored = IgnoredFields()

    def wait_for_workers(self) -> None:
        self._workers.ready()

    async def read[R: RequestBody, T](
        self, kind: type[R], handle: Callable[[Reader, R], T], body: bytes
    ) -> tuple[T, float]:
        """What `handle` makes of the body in a worker, and the seconds that are left of the request's allowance."""

        def call() -> tuple[Any, float]:
            worker = (workers := self._workers).take()
            try:
                return worker.call(read, kind, handle, pickle.PickleBuffer(body)), worker.seconds_left
            finally:
                workers.give_back(worker)

        (result, ignored), seconds = await asyncio.wrap_future(self._waiters.submit(call))
        self._ignored.report(ignored)
        return result, seconds

    def admit(self, order: Order) -> Generation:
        """Takes the order's places in the queue. The caller must `start` the result, and `thread.close` it."""
        for prompt in (min(order.prompts, key=len), max(order.prompts, key=len)):
            self.engine.check(prompt, order.params)
        return self.thread.open(order, self.models.adapter(order.model))

    async def start(self, generation: Generation, seconds: float) -> None:
        order = generation.order

        def new_masks(grammar: Grammar) -> Masks:
            worker = (workers := self._workers).take()
            try:
                return Masks(worker, self.options.allowance, seconds, order.model, grammar)
            except UserError:
                workers.give_back(worker)
                raise

        if order.grammar is not None:
            await self._grammar_places.acquire()
            generation.at_end.callback(self._grammar_places.release)
            generation.masks = await asyncio.wrap_future(self._waiters.submit(new_masks, order.grammar))
        self.thread.submit(generation)

    async def load_adapter(self, name: str, path: str) -> None:
        """Only the copy to the device comes between two steps."""
        async with self._changing:
            models = self.models.with_adapter(name)
            adapter = await asyncio.to_thread(self.engine.read_adapter, name, path, self._source)
            await self.thread.call(self.engine.load_adapter, name, adapter)
            await self._renew_workers(models)
            _log.info("Loaded the adapter %s", name)

    async def unload_adapter(self, name: str) -> None:
        """New requests for it are refused at once, and the open ones end first."""
        async with self._changing:
            self.models = self.models.without_adapter(name)
            await self._renew_workers(self.models)
            await self.thread.drained(name)
            await self.thread.call(self.engine.adapters.remove, name)
            _log.info("Unloaded the adapter %s", name)

    async def _renew_workers(self, models: ServedModels) -> None:
        self._workers = await asyncio.to_thread(lambda: self._new_workers(models).ready())
        self.models = models

    def _new_workers(self, models: ServedModels) -> Workers:
        """Each has a copy of the models and their templates. Those that are at work on an earlier copy finish."""
        engine, adapters = self.engine, {models.adapter(name) for name in models.names}
        reader = Reader(
            models=models,
            tokenizers={name: engine.vocabulary_of(name).tokenizer for name in adapters},
            sampling_defaults=self.sampling_defaults,
            template_defaults=self.options.template_defaults,
            model_ids=engine.model.architecture.vocabulary,
            max_model_len=engine.limits.max_model_len,
            capacity=self.thread.capacity,
        )
        return Workers(reader, warm_up, self.options.allowance)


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
