"""The time of Flash-Next's indexed attention over that of dense attention, measured on this CPU and predicted.

python benchmarks/plan_indexer.py
"""

import dataclasses
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pagedmoe.compare.planner import Settings
from pagedmoe.compare.planner.deployment import deploy
from pagedmoe.compare.planner.layers import Part
from pagedmoe.compare.planner.roofline import DEFAULT_EFFICIENCY, Roofline, seconds
from pagedmoe.compare.planner.routing import UNIFORM
from pagedmoe.compare.planner.serving_step import Batch, ServingStep
from pagedmoe.compare.planner.training_step import training_costs
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.workloads import Finetuning, Serving
from pagedmoe.kernels.backend import COMPILER_OPTIONS
from pagedmoe.kernels.indexed_attention.selection import Index
from pagedmoe.kernels.norms import Heads, RmsNorm
from pagedmoe.kernels.paged_attention import page_size
from pagedmoe.kernels.paged_attention.sequences import Sequences
from pagedmoe.models.architecture import LayerSpec, Mixer
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.network.indexed import IndexedSpec
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model

MODEL, PLATFORM, ROUNDS = open_model("qwen3.8-flash-next").architecture, read_platform("cpu"), 5
INDEXED = next(mixer for mixer in MODEL.mixers if isinstance(mixer, IndexedSpec))
BACKEND = choose_backend("cpu", "", MODEL, jnp.bfloat16)
STEPS = [(tokens, length) for tokens in (1, 256) for length in (2048, 32768, 131072)]
TRAINING_LENGTHS = 2048, 4096


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(shape[-1]), shape, jnp.bfloat16)


def inputs_of(mixer: Mixer, positions: jax.Array) -> tuple:
    sizes, count, (own, of_group) = INDEXED.sizes, len(positions), INDEXED.encode(positions)
    qkv = tuple(normal(count, heads, sizes.head_size) for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads))
    queries, keys = normal(count, sizes.index_heads, sizes.index_size), normal(count, sizes.index_size)
    index = Index(queries, keys, RmsNorm(MODEL.norm_epsilon), of_group)
    return Heads(qkv, (None,) * 3, *own), index if mixer == INDEXED else None


def serving(mixer: Mixer, tokens: int, length: int) -> Callable[[], object]:
    """A step of the last `tokens` of one sequence."""
    inputs, table = inputs_of(mixer, jnp.arange(length - tokens, length)), np.arange(length // page_size(BACKEND))
    sequences = Sequences._make(jnp.asarray(x, jnp.int32) for x in ([0, tokens], [length], table[None]))
    values = normal(1, len(table), *mixer.state.page_shape(BACKEND))
    cache = jax.lax.bitcast_convert_type(values, BACKEND.storage_dtype(values.dtype))

    def step(cache: jax.Array, inputs: tuple, sequences: Sequences) -> tuple:
        return mixer.serve(inputs, cache, jnp.int32(0), mixer.arrange(sequences, tokens, BACKEND), BACKEND)

    compiled = jax.jit(step, donate_argnums=0, compiler_options=COMPILER_OPTIONS)

    def run() -> object:
        nonlocal cache
        out, cache = compiled(cache, inputs, sequences)
        return out

    return run


def training(mixer: Mixer, length: int) -> Callable[[], object]:
    """The forward pass, and then both, as a layer is computed again."""
    (heads, other), segments = inputs_of(mixer, jnp.arange(length)), jnp.ones(length, jnp.int32)

    def forward(heads: Heads, other: Index | None, segments: jax.Array) -> jax.Array:
        return mixer.train((heads, other), segments, BACKEND).astype(jnp.float32).sum()

    passes = [jax.jit(x, compiler_options=COMPILER_OPTIONS) for x in (forward, jax.value_and_grad(forward))]
    return lambda: [each(heads, other, segments) for each in passes]


def measured(*runs: Callable[[], object]) -> list[float]:
    def timed(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    _, *rounds = ([timed(run) for run in runs] for _ in range(1 + ROUNDS))
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def predicted(mixer: Mixer, tokens: int | None, length: int) -> float:
    """With no `tokens`, for training."""
    model = dataclasses.replace(MODEL, layers=(LayerSpec(mixer, 128, False),), moe=None, vocabulary=256)
    workload = (
        Serving(input_len=length, output_len=1) if tokens else Finetuning(steps=1, batch_size=1, max_length=length)
    )
    deployment = deploy(model, PLATFORM, workload, Settings(), MeshShape())
    arguments = deployment, Roofline(PLATFORM, deployment.dtype, DEFAULT_EFFICIENCY["cpu"]), UNIFORM
    if isinstance(workload, Finetuning):
        return seconds(training_costs(*arguments, workload)[Part.ATTENTION])
    batch = Batch.alike(1, length) if tokens == 1 else Batch.alike(chunks=((length - tokens, length),))
    return seconds(ServingStep(*arguments).costs(batch)[Part.ATTENTION])


def main() -> None:
    print(f"{BACKEND}\n| step | length | indexed, ms | over dense | predicted |\n|---|--:|--:|--:|--:|")
    mixers = INDEXED, INDEXED.attention
    for tokens, length in [*STEPS, *((None, length) for length in TRAINING_LENGTHS)]:
        indexed, dense = measured(*(serving(x, tokens, length) if tokens else training(x, length) for x in mixers))
        ratio = predicted(INDEXED, tokens, length) / predicted(INDEXED.attention, tokens, length)
        print(f"| {tokens or 'training'} | {length:,} | {1000 * indexed:.2f} | {indexed / dense:.3f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
