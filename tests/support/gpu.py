"""Runs the GPU kernels on a CPU."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import callback, effects
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax.experimental.pallas import mosaic_gpu as plgpu

from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.chips import RTX_3090
from pagedmoe.kernels.gpu import compat, copying
from support.gpu_inline import stand_ins
from support.gpu_threads import in_step
from support.interpreters import with_host_operands, with_numpy_callbacks

GPU = Backend("pallas-gpu", "gpu", miss_copy="kernel")
AMPERE = Backend("pallas-gpu", "gpu", miss_copy="kernel", chip=RTX_3090)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def interpreted():
    """Kernels traced and compiled inside run in Pallas's GPU interpreter. Unwritten memory is NaN, and a race raises.

    The interpreter forgets a kernel's races when the next kernel starts, so a flag read at the end would miss most.
    """
    params = plgpu.InterpretGPUParams(detect_races=True, on_race="raise")
    with (
        plgpu.force_gpu_interpret_mode(params),
        _pinned_host_operands(),
        _callbacks_under_autodiff(),
        with_numpy_callbacks(),
        mock.patch.object(shared_memory, "_to_int", _to_int),
        stand_ins(),
        in_step(),
        mock.patch.object(copying, "_COPIERS", 2),
        mock.patch.object(compat, "in_own_stream", lambda function: function),
    ):
        yield
        jax.effects_barrier()


def interpret(function):
    with interpreted():
        function()


def _to_int(x, convert=shared_memory._to_int):
    return x.item() if isinstance(x, np.ndarray) else convert(x)


@contextlib.contextmanager
def _pinned_host_operands():
    """Lets the interpreter read a pool in pinned host memory, as a GPU does."""
    is_global = gpu_callbacks.is_gmem_memory_space

    def is_global_or_host(space):
        return space == jax.memory.Space.Host or is_global(space)

    with (
        with_host_operands(),
        mock.patch.object(gpu_callbacks, "is_gmem_memory_space", is_global_or_host),
    ):
        yield


@contextlib.contextmanager
def _callbacks_under_autodiff():
    """Lets `jax.checkpoint` and `custom_vjp` hold interpreted kernels, whose callbacks are safe to run twice."""
    with contextlib.ExitStack() as stack:
        for allowed in (effects.remat_allowed_effects, effects.custom_derivatives_allowed_effects):
            types = allowed._effect_types | {callback.OrderedIOEffect}
            stack.enter_context(mock.patch.object(allowed, "_effect_types", types))
        yield
