"""Stages that fill the memory: the pinned pool, a large paged model, and a large dense one."""

import dataclasses
import math
import time

import jax.numpy as jnp
import psutil

from ...common.progress import Progress, no_progress
from ...common.sizes import format_size
from ...models.loading.options import ModelOptions
from ...models.machine.allocators import PINNED_MARGIN
from ...models.machine.hardware import look
from ...models.model import weight_demand
from ...models.weights.source import open_model
from ...serve.api import complete_all
from ...serve.engine import Engine
from ...serve.memory.limits import EngineOptions
from ...serve.request import SamplingParams
from .sizes import GEMMA, ONE_CHAT, QWEN, options
from .stages import Setting, StageOutcome

_BUDGET = 4 * 2**30


def pinned_memory(setting: Setting) -> StageOutcome:
    """Four layers of Qwen3 make a pool of 4.5 GiB, for which an allocator that doubles would pin 8."""
    model = options(
        setting, QWEN, resident=False, layers=4, resident_experts=0.25, pack_experts=False, device_memory=_BUDGET
    )
    held = []  # By this process, from the first piece of the weights on.
    engine = _load(model, ONE_CHAT, lambda *_: held.append(psutil.Process().memory_info().rss))
    pool, growth, region = engine.model.plan.pool_bytes, psutil.Process().memory_info().rss - held[0], look().total
    sizes = {"pool": pool, "host_growth": growth, "device_budget": _BUDGET, "device_limit": region}
    outcome = StageOutcome({name: format_size(size) for name, size in sizes.items()})
    outcome.require(growth <= pool + PINNED_MARGIN, f"a pool of {format_size(pool)} took {format_size(growth)}")
    outcome.require(region <= 1.01 * _BUDGET, f"the device's allocator may take {format_size(region)}")
    return outcome


def paged_qwen3(setting: Setting) -> StageOutcome:
    """As `generate` runs it, with half of the experts resident, or as many as a smaller device has room for."""
    model = options(setting, QWEN, resident=False)
    demand = weight_demand(open_model(model.model).architecture, jnp.dtype(model.dtype))
    if setting.on_cpu or demand.weights + demand.all_experts < 1.5 * setting.hardware.usable[0]:
        model = dataclasses.replace(model, resident_experts=0.5)
    outcome, engine = _answer(model, ONE_CHAT, [1] if setting.on_cpu else [1, 16])
    outcome.require(engine.counters.expert_misses, "no expert was paged")
    return outcome


def gemma_start(setting: Setting) -> StageOutcome:
    """As `serve` starts it: the KV cache takes all the memory that is left."""
    if setting.on_cpu:
        return _answer(options(setting, GEMMA), ONE_CHAT, [1])[0]
    return _answer(options(setting, GEMMA), EngineOptions(), None)[0]


def _load(model: ModelOptions, sizes: EngineOptions, progress: Progress = no_progress) -> Engine:
    return Engine.load(open_model(model.model), model, sizes, progress)


def _answer(model: ModelOptions, sizes: EngineOptions, steps: list[int] | None) -> tuple[StageOutcome, Engine]:
    start, engine = time.perf_counter(), _load(model, sizes)
    engine.executor.warm_up(no_progress, steps)
    figures = {
        "layers": len(engine.model.architecture.layers),
        "backend": str(engine.model.backend),
        "memory": str(engine.executor.model.plan),
        "start_s": time.perf_counter() - start,
    }
    (answer,) = complete_all(engine, [list(range(max(steps or [32])))], [SamplingParams(max_tokens=8, temperature=0)])
    outcome = StageOutcome(figures)
    outcome.require(len(answer.tokens) == 8, f"the answer has {len(answer.tokens)} of 8 tokens")
    outcome.require(all(math.isfinite(token.logprob) for token in answer.tokens), "a score is not finite")
    outcome.require(engine.executor.model.plan.slots == engine.model.plan.slots, "the planned slots did not fit")
    return outcome, engine
