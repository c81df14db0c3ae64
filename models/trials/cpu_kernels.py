"""Calls of the kernels that only a CPU has: the dense products and the sampler."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels import sampling
from ...kernels.backend import Backend
from ...kernels.linear import by_head, linear
from ...kernels.linear.matrix import Dense
from ...kernels.sampling.settings import SamplerSettings
from ..architecture import Architecture
from ..network.latent import LatentSpec
from .arrays import STREAMS, Case, Random, beside_reference


def cpu_cases(architecture: Architecture, backend: Backend) -> Iterator[Case]:
    if backend.name == "native":
        yield _linear_case(architecture.hidden, backend)
        yield from (_by_head_case(mixer, backend) for mixer in architecture.mixers if isinstance(mixer, LatentSpec))
        yield _sampling_case(architecture.vocabulary, backend)


def _linear_case(hidden: int, backend: Backend) -> Case:
    def product(x: jax.Array, stack: jax.Array, index: jax.Array, backend: Backend) -> jax.Array:
        return linear(x, Dense(stack, index), backend)

    arguments = Random((STREAMS, hidden)), Random((2, hidden, hidden), stored=True), np.int32(1)
    return Case("linear", f"{STREAMS} tokens, {hidden} x {hidden}", *beside_reference(product, backend), arguments)


def _by_head_case(kind: LatentSpec, backend: Backend) -> Case:
    """Queries go back through the keys' part of the expansion, and latents forward through the values'."""
    keys, outputs = kind.plain_size, kind.plain_size + kind.value_size

    def products(queries: jax.Array, latents: jax.Array, stack: jax.Array, index: jax.Array, backend: Backend) -> Any:
        product = partial(by_head, matrix=Dense(stack, index), backend=backend)
        absorbed = product(queries, outputs=range(keys), back=True)
        return absorbed, product(latents, outputs=range(keys, outputs), back=False)

    rows = (Random((STREAMS, kind.heads, size)) for size in (keys, kind.rank))
    arguments = *rows, Random((2, kind.heads * outputs, kind.rank), stored=True), np.int32(1)
    shape = f"{STREAMS} tokens, {kind.heads} heads of {outputs} x {kind.rank}"
    return Case("linear", shape, *beside_reference(products, backend), arguments)


def _sampling_case(vocabulary: int, backend: Backend) -> Case:
    """The streams mix the settings, and each must get the token that XLA gives it."""

    def choose(logits: jax.Array, settings: Any, counts: jax.Array, bias: jax.Array, backend: Backend) -> jax.Array:
        logits, bias = logits.astype(jnp.float32), bias.astype(jnp.float32)
        return sampling.choose(logits, settings, jnp.abs(counts).astype(jnp.int32), bias, vocabulary, backend)[0]

    def in_turn(*values: float, dtype: type = np.float32) -> np.ndarray:
        return np.resize(np.array(values, dtype), STREAMS)

    rng, streams = np.random.default_rng(0), np.arange(STREAMS, dtype=np.int32)
    settings = SamplerSettings(
        lanes=streams,
        seeds=rng.integers(2**32, size=(STREAMS, 2), dtype=np.uint32),
        positions=streams,
        drafts=np.zeros((STREAMS, 0), np.int32),
        temperature=in_turn(0, 0.6, 1, 1.5),
        top_k=in_turn(0, 20, 0, dtype=np.int32),
        top_p=in_turn(1, 1, 0.95, 0.5, 0.8),
        min_p=in_turn(0, 0, 0, 0, 0, 0.05),
        presence_penalty=in_turn(1.5),
        frequency_penalty=in_turn(0.5),
        repetition_penalty=in_turn(1.2),
        adjusted=streams >= STREAMS // 2,
        wants_alternatives=np.zeros(STREAMS, bool),
        allowed=rng.integers(-(2**31), 2**31, (STREAMS, -(-vocabulary // 32)), np.int32),
    )
    counts, bias = (Random((STREAMS, vocabulary), scale) for scale in (2, 1))
    arguments = Random((STREAMS, 1, vocabulary), 3), settings, counts, bias
    pair = partial(choose, backend=backend), partial(choose, backend=backend.without("sampling", ""))
    return Case("sampling", f"{STREAMS} streams of {vocabulary} logits", *pair, arguments, exact=True)
