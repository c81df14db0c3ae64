"""Programs lowered for an accelerator with no compiler for it. Pallas does all of its own work by then."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp

from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.loading.load.load import Target
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.trials.arrays import describe
from pagedmoe.models.trials.cases import kernel_cases
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.budget import Limits
from pagedmoe.paging.pools.buffers import Memories
from pagedmoe.serve.memory.limits import EngineOptions, plan_engine
from pagedmoe.serve.memory.paging_mode import bucket_modes
from pagedmoe.serve.step.programs import Programs
from pagedmoe.train.lowering import lower_step
from pagedmoe.train.memory import training_demand, training_target
from pagedmoe.train.settings import Recipe


@contextlib.contextmanager
def lowering_for(name, architecture, device_memory):
    """Yields a `Target`. Inside, `jit(...).lower` is for that platform."""
    platform, lower = read_platform(name), jax.stages.Traced.lower
    kind = "cuda" if platform.kind == "gpu" else "tpu"
    device = jax.sharding.AbstractDevice(device_kind=platform.generation, num_cores=1, platform=kind)
    mesh = jax.sharding.AbstractMesh((1,), ("device",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    memories = Memories(*(jax.NamedSharding(mesh, jax.P(), memory_kind=kind) for kind in ("device", "pinned_host")))
    backend = choose_backend(platform.kind, platform.generation, architecture, "bfloat16")
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        stack.enter_context(
            mock.patch.object(jax.stages.Traced, "lower", lambda self, **_: lower(self, lowering_platforms=(kind,)))
        )
        if platform.kind == "gpu":
            capability = tuple(map(int, platform.generation.split(".")))
            stack.enter_context(mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: capability))
        yield Target(jnp.dtype("bfloat16"), backend, memories, Limits(device_memory, 2**40))


def kernels_in(lowered):
    return set(re.findall(r"pagedmoe_[a-z_]*[a-z]", lowered.as_text()))


def lower_cases(name, model):
    """The kernels of each of `check`'s cases, by its name and format."""
    architecture, found = open_model(model).architecture, {}
    with lowering_for(name, architecture, 0) as target:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # Their routing is worked out here.
            cases = list(kernel_cases(architecture, target.dtype, target.backend, 256))
        for case in cases:
            if (case.name, case.stored) not in found:
                lowered = jax.jit(case.kernel, donate_argnums=case.donated).lower(*describe(case.arguments, target))
                found[case.name, case.stored] = sorted(kernels_in(lowered))
    return jax.__version__, found


def lower_steps(name, model, device_memory):
    """The plans of paged serving and training, and the kernels of a decode, a prefill and a training step."""
    architecture, recipe = open_model(model).architecture, Recipe(batch_size=1)
    with lowering_for(name, architecture, device_memory) as target:
        options = EngineOptions(max_model_len=8192, kv_cache_tokens=16384)
        served, limits = plan_engine(
            dataclasses.replace(target, pack_experts=None), options, lambda x, job: x.describe(architecture, job)
        )
        with mock.patch("pagedmoe.serve.step.programs.compile_program", kernels_in):
            programs = Programs(served, limits, architecture.vocabulary)
            steps = [
                programs.compile_step(size, bucket_modes(limits.paging_mode, size, architecture.moe)[-1])
                for size in (1, limits.max_step_tokens)
            ]
        target = training_target(target, architecture, recipe.lora)
        trained = target.describe(architecture, training_demand(recipe, 2048, target))
        return (served.plan, trained.plan), [*steps, kernels_in(lower_step(trained, recipe, 2048))]
