"""The serving step of a real-size model, compiled for a device that is not here. Runs under `with_compiler`."""

import jax
import numpy as np

from pagedmoe.models.model import tree_bytes, weight_demand
from pagedmoe.models.source import open_model
from pagedmoe.paging.budget import Limits
from pagedmoe.paging.buffers import allocator, writer
from pagedmoe.serve.limits import EngineOptions, resolve_limits
from pagedmoe.serve.programs import Programs
from support.compilers import report


def compile_serving(platform, name, device_memory, **options):
    architecture = open_model(name).architecture
    target = platform.target(architecture, "bfloat16", Limits(device_memory, host=2**40))
    limits = resolve_limits(EngineOptions(**options), architecture, weight_demand(architecture, target.dtype), target)
    model = target.describe(architecture, lambda architecture, weights: limits.demand(architecture, weights, target))
    programs, pool = Programs(model, limits, architecture.vocabulary), model.experts.pool
    return {
        "backend": model.backend,
        "plan": model.plan,
        "kv": [tree_bytes(cache) for cache in programs.state_spec.caches.kv],
        "steps": {bucket: report(programs.compile_step(bucket)) for bucket in (1, limits.max_step_tokens)},
        # JAX refuses a result in host memory from an absent GPU, which lists no memory kinds.
        "loading": _compile_loading(pool, target.memories.device) if platform.kind == "tpu" else [],
    }


def _compile_loading(pool, device):
    piece = jax.ShapeDtypeStruct((1, *pool.shape[1:]), pool.dtype, sharding=device)
    start = jax.ShapeDtypeStruct((4,), np.int32, sharding=device)
    return [
        report(allocator(pool).lower().compile()),
        report(writer(pool.sharding).lower(pool, piece, start).compile()),
    ]
