"""Programs lowered for an accelerator with no compiler for it. Pallas does all of its own work by then."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp

from pagedmoe.compare.absent_callbacks import absent_callbacks
from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.model import describe as describe_model
from pagedmoe.models.parallel.mesh import AXES
from pagedmoe.models.trials.arrays import AnyDevice, describe
from pagedmoe.models.trials.cases import kernel_cases
from pagedmoe.models.trials.mixers import MIXER_CASES
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.pools.buffers import Memories
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.paging_mode import bucket_modes
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.programs import Programs
from pagedmoe.train.lora.tuner import lower_step
from pagedmoe.train.methods import method_of
from pagedmoe.train.settings import Recipe
from pagedmoe.train.task import TrainingTask
from support.planning import on_one_device


@contextlib.contextmanager
def lowering_for(name, architecture, shape=None):
    """Yields a `Rig`. Inside, `jit(...).lower` is for that platform, on one device or on a mesh of that `shape`."""
    platform, lower = read_platform(name), jax.stages.Traced.lower
    kind = "cuda" if platform.kind == "gpu" else "tpu"
    device = jax.sharding.AbstractDevice(device_kind=platform.generation, num_cores=1, platform=kind)
    sizes, axes = (dataclasses.astuple(shape), AXES) if shape else ((1,), ("device",))
    mesh = jax.sharding.AbstractMesh(sizes, axes, (jax.sharding.AxisType.Auto,) * len(axes), abstract_device=device)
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
        yield AnyDevice(jnp.dtype("bfloat16"), backend, memories)


def kernels_in(lowered):
    return set(re.findall(r"pagedmoe_[a-z_]*[a-z]", lowered.as_text()))


def lower_cases(name, model, hybrid_model):
    """The kernels of each of `check`'s cases, by its name and format. The second model adds those of its mixers."""
    architecture, found = open_model(model).architecture, {}
    mixers = [mixer for mixer in open_model(hybrid_model).architecture.mixers if type(mixer) in MIXER_CASES]
    with lowering_for(name, architecture) as rig:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # Their routing is worked out here.
            cases = list(kernel_cases(architecture, rig.dtype, rig.backend, 256))
            cases += (case for mixer in mixers for case in MIXER_CASES[type(mixer)](mixer, rig.backend, 256))
        for case in cases:
            if (case.name, case.stored) not in found:
                lowered = jax.jit(case.kernel, donate_argnums=case.donated).lower(*describe(case.arguments, rig))
                found[case.name, case.stored] = sorted(kernels_in(lowered))
    return jax.__version__, found


def lower_steps(name, model, device_memory):
    """The plans of paged serving and training, and the kernels of a decode, a prefill and a training step."""
    architecture, recipe = open_model(model).architecture, Recipe(batch_size=1)
    options, machine = on_one_device(device_memory=device_memory), read_platform(name).machine
    tasks = ServingTask(options, EngineOptions(kv_cache_tokens=16384)), TrainingTask(options, recipe, 2048)
    with lowering_for(name, architecture) as rig:
        served, trained = (describe_model(plan(architecture, machine, task), rig.memories) for task in tasks)
        limits = served.deployment.limits
        with mock.patch("pagedmoe.serve.step.programs.compile_program", lambda lowered, _: kernels_in(lowered)):
            programs = Programs(served, architecture.vocabulary)
            steps = [
                programs.compile_step(size, bucket_modes(limits.paging_mode, size, served.layout)[-1])
                for size in (1, limits.max_step_tokens)
            ]
        return (served.plan, trained.plan), [*steps, kernels_in(lower_step(trained, recipe, 2048))]


def lower_serving(name, model, options, engine, tokens):
    """The deployment, and the kernels of a step of so many tokens."""
    architecture = engine.served(open_model(model)).architecture
    with lowering_for(name, architecture) as rig:
        deployment = plan(architecture, read_platform(name).machine, ServingTask(options, engine))
        with mock.patch("pagedmoe.serve.step.programs.compile_program", lambda lowered, _: kernels_in(lowered)):
            programs = Programs(describe_model(deployment, rig.memories), architecture.vocabulary)
            return deployment, programs.compile_step(tokens)


def lower_from_disk(name, model, options):
    """The plan of a server whose experts stay on disk, and the text of its decode step on the options' mesh."""
    architecture, machine = open_model(model).architecture, read_platform(name, {"disk_bandwidth": "3GB/s"}).machine
    deployment = plan(architecture, machine, ServingTask(options, EngineOptions(kv_cache_tokens=4096)))
    with (
        lowering_for(name, architecture, deployment.mesh) as rig,
        absent_callbacks(deployment),
        # A callback needs the devices only to choose one, and on a mesh each makes its own.
        mock.patch("jax._src.dispatch.prim_requires_devices_during_lowering", set()),
        mock.patch("pagedmoe.serve.step.programs.compile_program", lambda lowered, _: lowered.as_text()),
    ):
        programs = Programs(describe_model(deployment, rig.memories), architecture.vocabulary)
        return deployment.plan, programs.compile_step(1)


def lower_blocks(name, model, recipe, length):
    """The plan of a run of blocks, and the kernels of all its programs."""
    architecture, task = open_model(model).architecture, TrainingTask(on_one_device(), recipe, length)
    with lowering_for(name, architecture) as rig:
        trained = describe_model(plan(architecture, read_platform(name).machine, task), rig.memories)
        programs = method_of(recipe, architecture).programs(trained, length)
        return trained.plan, set().union(*(kernels_in(program.lowered) for program in programs))
