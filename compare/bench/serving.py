"""Measuring our own engine: behind its HTTP server, through the client that measures any other."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import uvicorn

from ...common.errors import UserError
from ...common.progress import Progress, no_progress
from ...models.loading.options import ModelOptions
from ...models.weights.source import ModelSource
from ...serve.engine import Engine
from ...serve.http.app import create_app
from ...serve.http.server import bind
from ...serve.http.service import ServerOptions, Service
from ...serve.memory.limits import EngineOptions
from ..platforms import Platform
from ..results import Conditions, Result
from ..workloads import Serving
from .client import Server, send_all
from .machine import run_fields
from .processes import other_process
from .prompts import Prompts
from .sweep import Sweeper

_LOOPBACK = "127.0.0.1"
_UNLIMITED = 2**30


class ServingBench:
    """One loaded engine, which measures any number of workloads."""

    def __init__(
        self,
        engine: Engine,
        options: tuple[ModelOptions, EngineOptions],
        platform: Platform | None,
        send: Any,
        to: Server,
    ) -> None:
        self.engine, self._platform = engine, platform
        self._model_options, self._engine_options = options
        self._counted = dataclasses.replace(engine.counters)
        self._sweeper = Sweeper(to, self._model_options.model, engine.tokenizer, 0, send, self._paging)

    @classmethod
    @contextlib.contextmanager
    def around(
        cls,
        engine: Engine,
        source: ModelSource,
        options: tuple[ModelOptions, EngineOptions],
        platform: Platform | None = None,
    ) -> Iterator[Self]:
        """Serves an engine that was loaded with `options`. By default the `platform` is looked for among ours.

        The client has a process of its own, or it would take the GIL from the engine as no other server's does.
        """
        with _served(engine, source) as server, other_process() as call:
            yield cls(engine, options, platform, functools.partial(call, send_all), server)

    def run(self, workload: Serving, progress: Progress = no_progress) -> Result:
        sweep, limits = self._sweeper.run(workload, progress), self.engine.limits
        fields = run_fields(self.engine.executor.model, self._model_options, self._platform)
        fields["settings"] |= dataclasses.asdict(self._engine_options)
        fields["resolved"] |= dataclasses.asdict(limits)
        conditions = Conditions.ours(self._model_options.dtype, engine=self._engine_options)
        return Result(workload=workload, conditions=conditions, **fields, **vars(sweep))

    def _paging(self) -> dict[str, Any]:
        before, now = self._counted, dataclasses.replace(self.engine.counters)
        self._counted = now
        hits, misses = now.expert_hits - before.expert_hits, now.expert_misses - before.expert_misses
        return {
            "expert_miss_rate": misses / (hits + misses) if hits + misses else None,
            "expert_bytes_copied": now.expert_bytes_copied - before.expert_bytes_copied,
        }


def measure_serving(
    workloads: Sequence[Serving],
    model_options: ModelOptions,
    engine_options: EngineOptions,
    platform: Platform | None = None,
    progress: Progress = no_progress,
) -> Iterator[Result]:
    """Loads the model once, for the longest of the workloads, and only when nothing else can be refused."""
    source = model_options.open()
    longest = max(workload.input_len + workload.output_len for workload in workloads)
    limits = {
        "the model": source.architecture.max_positions,
        "--max_model_len": engine_options.max_model_len,
        "--kv_cache_tokens": engine_options.kv_cache_tokens,
    }
    for name, limit in limits.items():
        if limit and limit < longest:
            raise UserError(f"A request has {longest:,} tokens, but {name} allows {limit:,}; shorten the workload")
    for origin in {workload.prompts for workload in workloads}:
        Prompts(origin, source.tokenizer)
    engine_options = dataclasses.replace(engine_options, max_model_len=engine_options.max_model_len or longest)
    engine = Engine.load(source, model_options, engine_options, progress)
    engine.executor.warm_up(progress)
    with ServingBench.around(engine, source, (model_options, engine_options), platform) as bench:
        for workload in workloads:
            yield bench.run(workload, progress)


@contextlib.contextmanager
def _served(engine: Engine, source: ModelSource) -> Iterator[Server]:
    key = secrets.token_urlsafe()  # Nobody else on the machine can add to the load.
    options = ServerOptions(api_key=key, max_queued_requests=_UNLIMITED, generation_config=False)
    service = Service(engine, source, options)
    config = uvicorn.Config(
        create_app(service), lifespan="off", ws="none", log_config=None, access_log=False, timeout_keep_alive=_UNLIMITED
    )
    server = uvicorn.Server(config)
    with bind(_LOOPBACK, 0) as listener:
        listener.listen(config.backlog)

        async def run() -> None:
            service.thread.start()
            try:
                await server.serve([listener])
            finally:
                service.thread.stop()

        address = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=lambda: asyncio.run(run(), loop_factory=config.get_loop_factory()))
        gc.freeze()  # As `serve` does.
        thread.start()
        try:
            yield Server(address, key, timeout=_UNLIMITED)
        finally:
            server.should_exit = True
            thread.join()
            gc.unfreeze()
