"""Stages that serve over HTTP."""

import dataclasses

import numpy as np

from ...common.progress import no_progress
from ...models.loading.options import ModelOptions
from ...models.loading.plan import plan
from ...models.machine.hardware import survey
from ...models.machine.machine import Machine
from ...models.network.routing_script import RoutingScript
from ...models.weights.source import open_model
from ...serve.api import complete_all
from ...serve.engine import Engine
from ...serve.memory.limits import EngineOptions
from ...serve.memory.task import ServingTask
from ...serve.request import SamplingParams, Update
from ..bench.machine import this_machine
from ..bench.serving import ServingBench
from ..planner.routing import GRANITE_LIKE
from ..results import write_result
from ..workloads import Serving
from .sizes import GRANITE, options, timed_model
from .stages import Setting, StageOutcome
from .static_offload import statically_offloaded

_SIDES = {
    "resident": {},
    "paged": {"resident_experts": 0.5},
    "static_offload": {"resident_experts": 0.5, "pack_experts": False},
    "xla": {"kernels": "xla"},
}
_SCRIPT_STREAMS = 16
_ROUTING_NOTE = "The weights are random, so the routing was replaced by one drawn from Granite's statistics."


def rates(setting: Setting, side: str) -> StageOutcome:
    """One stream's decode and prefill."""
    this_machine()
    lengths = {"input_len": 64, "output_len": 48} if setting.on_cpu else {"input_len": 1024, "output_len": 128}
    workload = Serving.model_validate({"name": side, "num_prompts": 2, "max_concurrency": 1, **lengths})
    length, model = workload.input_len + workload.output_len, options(setting, timed_model(setting), **_SIDES[side])
    sizes = EngineOptions(
        max_model_len=length,
        kv_cache_tokens=8 * length,
        max_num_seqs=1,
        max_num_batched_tokens=workload.input_len,
        paging_mode="cache" if side == "static_offload" else "auto",
    )
    source = open_model(model.model)
    loaded, moe = Engine.load(source, model, sizes), source.architecture.moe
    assert moe is not None
    logits = [x.logits[:, :_SCRIPT_STREAMS].swapaxes(0, 1).reshape(-1, moe.experts) for x in GRANITE_LIKE.samples(moe)]
    weights = statically_offloaded(loaded.model) if side == "static_offload" else loaded.model
    engine = Engine(weights, loaded.tokenizer, script=RoutingScript(np.stack(logits)))
    engine.executor.warm_up(no_progress, [1, workload.input_len])
    with ServingBench.around(engine, source, (model, sizes)) as bench:
        result = bench.run(workload)
    result = result.model_copy(update={"notes": (*result.notes, _ROUTING_NOTE)})
    file = f"{'results' if side in ('resident', 'paged') else 'baselines'}/serving-{side}.json"
    write_result(result, setting.folder / file)
    (point,) = result.points
    if point.failed or not (point.median_tpot_ms and point.median_ttft_ms):
        return StageOutcome({"result": file}, list(point.errors) or ["no request was timed"])
    return StageOutcome(
        {
            "model": result.resolved["model_shape"],
            "backend": result.backend,
            "decode_tokens_per_s": 1000 / point.median_tpot_ms,
            "prefill_tokens_per_s": 1000 * workload.input_len / point.median_ttft_ms,
            "miss_rate": point.expert_miss_rate,
            "result": file,
        }
    )


def burst(setting: Setting) -> StageOutcome:
    """One chat, a burst and one chat, which move memory between slots and KV. Then every move there is, in turn."""
    this_machine()
    chunk, at_once = (4, 2) if setting.on_cpu else (64, 32)
    sizes = EngineOptions(max_model_len=4096, max_num_seqs=at_once, max_num_batched_tokens=chunk, prefix_caching=False)
    model = _with_room_for(0.3, options(setting, GRANITE), sizes)
    source = open_model(model.model)
    engine, outcome = Engine.load(source, model, sizes), StageOutcome()
    engine.executor.warm_up(no_progress, engine.limits.buckets)
    chat = Serving(input_len=8, output_len=16 if setting.on_cpu else 256, num_prompts=1, repeats=1)
    # Each of the burst's requests is too long for the smallest KV cache.
    rush = Serving(input_len=engine.limits.splits[0], output_len=8, num_prompts=at_once, repeats=1)
    with ServingBench.around(engine, source, (model, sizes)) as bench:
        for phase, workload in (("chat", chat), ("burst", rush), ("last chat", chat)):
            (point,) = bench.run(workload).points
            outcome.require(point.completed == workload.num_prompts, f"{phase}: {'; '.join(point.errors)}")
    splits, planned = len(engine.executor.splits), [split.model.plan.slots for split in engine.executor.splits]
    outcome.figures = {"splits": splits, "moves_under_load": engine.counters.split_moves}
    outcome.require(engine.counters.split_moves, "the burst did not move the split")
    tour = [split for old in range(splits) for new in range(splits) if new != old for split in (old, new)]
    engine.controller = None
    prompt, params = list(range(chunk)), SamplingParams(max_tokens=len(tour) + 2, temperature=0)
    (expected,), updates = complete_all(engine, [prompt], [params]), list[Update]()
    engine.submit(prompt, params, updates.append)
    for split in tour:
        engine.step()
        engine.move_to(split)
        outcome.require(engine.executor.split == split, f"the move to split {split} failed")
    while engine.busy:
        engine.step()
    same = [token for update in updates for token in update.tokens] == list(expected.tokens)
    outcome.require(same, "an answer changed while the split moved")
    outcome.require([split.model.plan.slots for split in engine.executor.splits] == planned, "some slots did not fit")
    outcome.figures["moves"] = engine.counters.split_moves
    return outcome


def _with_room_for(share: float, model: ModelOptions, sizes: EngineOptions) -> ModelOptions:
    """With a budget in which that share of the experts' bytes is left for slots and KV."""
    task = ServingTask(dataclasses.replace(model, pack_experts=False), sizes)
    demand = plan(open_model(model.model).architecture, Machine.of(survey()), task).plan.demand
    return dataclasses.replace(model, device_memory=demand.weights + demand.scratch + int(share * demand.all_experts))
