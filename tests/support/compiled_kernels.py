"""What ptxas makes of single GPU kernels at real sizes. Runs under `with_compiler`."""

from functools import partial

import jax
import jax.numpy as jnp

from kernel_figures.ptxas import built_kernels
from pagedmoe.kernels import delta_training
from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.chips import gpu_chip
from pagedmoe.kernels.delta_rule import gpu as delta_rule
from pagedmoe.kernels.delta_rule.inputs import Inputs as DeltaInputs
from pagedmoe.kernels.delta_rule.inputs import Sizes
from pagedmoe.kernels.expert_ffn import gpu as expert_ffn
from pagedmoe.kernels.expert_train import gpu as expert_train
from pagedmoe.kernels.expert_train.arrays import Backward, Inputs
from pagedmoe.kernels.flash_attention import gpu as flash_attention
from pagedmoe.kernels.formats.quantised import DTYPE, Quantised, quantised_shape
from pagedmoe.kernels.indexed_attention import gpu as indexed_attention
from pagedmoe.kernels.indexed_attention import rows as indexed
from pagedmoe.kernels.numerics import GELU_TANH
from pagedmoe.kernels.paged_attention import gpu as paged_attention
from pagedmoe.kernels.paged_attention.sequences import Scoring, Sequences
from pagedmoe.kernels.targets import absent_devices, absent_shardings
from pagedmoe.kernels.work import Work


def build_kernels(platform, expert_cases, head_size):
    """For each (function, bits, blocks, rows, width, hidden) of quantised experts, and for the mixers' kernels."""
    device, _ = absent_shardings(absent_devices("gpu", platform.compiler_target)[0])

    def array(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=device)

    def build(function, *arguments, **options):
        program = jax.jit(partial(function, chip=gpu_chip(platform.generation), **options))
        return built_kernels(lambda: program.lower(*arguments).compile())[1]

    indices, built = partial(array, dtype=jnp.int32), {}
    for case in expert_cases:
        name, bits, blocks, rows, width, hidden = case
        weights = Quantised(array(64, *quantised_shape(width, hidden, bits), dtype=DTYPE), width, bits)
        work = Work(indices(blocks), indices(blocks), indices())
        wide, narrow = array(blocks, rows, hidden), array(blocks, rows, width)
        if name == "backward":
            arguments = Inputs(wide, narrow, narrow), wide, narrow, weights, work, Backward(wide, *[narrow] * 4)
        else:
            arguments = (
                *([wide] if name == "expert_ffn" else [array(64, hidden), indices(blocks, rows)]),
                weights,
                work,
                wide,
            )
        module = expert_train if name == "backward" else expert_ffn
        built[case] = build(getattr(module, name), *arguments, activation=GELU_TANH)
    q, kv, log_sums = array(2048, 16, head_size), array(2048, 2, head_size), array(16, 2048, dtype=jnp.float32)
    sizes, floats = Sizes(16, 32, 128, 128, 4), partial(array, dtype=jnp.float32)
    inputs = DeltaInputs(array(2048, sizes.channels), floats(4, sizes.channels), floats(2048, 32), floats(2048, 32))
    arguments = floats(30, 18, *sizes.block_shape), indices(), Sequences(indices(65), indices(64), indices(64, 11))
    built["recurrence"] = build(lambda *given, chip: delta_rule.step(*given, sizes), inputs, *arguments)
    backend = Backend("pallas-gpu", "gpu")
    slopes = jax.grad(lambda *given, chip: delta_training.over_segments(*given, sizes, backend).sum())
    built["its gradient"] = build(slopes, inputs, indices(2048))
    queries = indexed.Queries(array(300, 24, 256), array(300, 4, 128), indices(300), indices(300))
    attend = partial(indexed_attention.attend, sizes=indexed.Sizes(24, 2, 256, 4, 128, 4, 512), scale=0.1)
    for dtype in (jnp.bfloat16, jnp.uint8):
        built[dtype] = build(attend, queries, indexed.Rows(array(2**20, 1152, dtype=dtype), indices(4, 4096), 64))
    latents = array(16, 128, 576), array(2, 64, 1, 64, 576, dtype=jnp.uint8), indices()
    sequences, scoring = Sequences(indices(17), indices(16), indices(16, 64)), Scoring(0.1, None, None, 512)
    built["fp8 latents"] = build(paged_attention.paged_attention, *latents, sequences, scoring=scoring)
    return built | {"attention": build(flash_attention.backward, q, kv, kv, indices(2048), q, log_sums, q, scale=0.1)}
