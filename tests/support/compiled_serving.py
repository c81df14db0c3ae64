"""The serving step of a real-size model, compiled for a device that is not here. Runs under `with_compiler`."""

import jax
import numpy as np

from pagedmoe.models.model import tree_bytes
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.pools.buffers import allocator, writer
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.paging_mode import bucket_modes
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.programs import Programs
from support.compilers import report
from support.planning import described, on_one_device


def compile_serving(platform, name, device_memory, pack_experts=None, **options):
    architecture = open_model(name).architecture
    task = ServingTask(on_one_device(device_memory=device_memory, pack_experts=pack_experts), EngineOptions(**options))
    model = described(platform, architecture, task)
    programs, limits = Programs(model, architecture.vocabulary), model.deployment.limits
    pool = model.experts.pool
    modes = {
        bucket: bucket_modes(limits.paging_mode, bucket, model.layout)[-1] for bucket in (1, limits.max_step_tokens)
    }
    steps = {bucket: programs.compile_step(bucket, mode) for bucket, mode in modes.items()}
    return {
        "streaming_text": next((steps[bucket].as_text() for bucket, mode in modes.items() if mode == "stream"), None),
        "backend": model.backend,
        "plan": model.plan,
        "kv": [tree_bytes(cache) for cache in programs.state_spec.caches.kv],
        "steps": {bucket: report(step) for bucket, step in steps.items()},
        # JAX refuses a result in host memory from an absent GPU, which lists no memory kinds.
        "loading": _compile_loading(pool, model.memories.device) if platform.kind == "tpu" else [],
    }


def _compile_loading(pool, device):
    piece = jax.ShapeDtypeStruct((1, *pool.shape[1:]), pool.dtype, sharding=device)
    start = jax.ShapeDtypeStruct((4,), np.int32, sharding=device)
    return [
        report(allocator(pool).lower().compile()),
        report(writer(pool.sharding).lower(pool, piece, start).compile()),
    ]


def compile_side_programs(platform, name, options, engine, room):
    """The plan, and a report on each of a server's programs but its steps."""
    architecture, task = engine.served(open_model(name)).architecture, ServingTask(options, engine, room=room)
    model = described(platform, architecture, task)
    programs = Programs(model, architecture.vocabulary, task.bank(model.deployment))
    compiled = {
        "scoring": programs.compile_scoring(),
        "lane": programs.compile_lane_loading(),
        "adapter": programs.compile_adapter_loading(),
        "sampler": programs.compile_new_sampler(),
        "kv": programs.compile_new_kv(),
        "first slots": programs.compile_new_slots(first=True),
        "slots": programs.compile_new_slots(),
    }
    for kind in range(len(programs.pages)) if model.mesh.ranks == 1 else ():  # Only then can a split change.
        compiled[f"read {kind}"] = programs.compile_page_reading(kind)
        compiled[f"write {kind}"] = programs.compile_page_writing(kind)
    return model.plan, {name: report(program) for name, program in compiled.items()}
