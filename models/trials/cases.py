"""Calls of every kernel at a model's own sizes."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ...kernels.backend import Backend
from ...kernels.formats.coded.layout import Slot
from ...kernels.linear import linear
from ...kernels.linear import unsupported as unsupported_linear
from ...kernels.linear.matrix import Dense
from ..architecture import Architecture
from .arrays import Case, Random, beside_reference
from .coded import dense_slots
from .cpu_kernels import cpu_cases
from .experts import ExpertCases
from .mixers import MIXER_CASES
from .small_kernels import small_cases
from .stored import CODED


def kernel_cases(
    architecture: Architecture, dtype: DTypeLike, backend: Backend, tokens: int, expert_bytes: float = math.inf
) -> Iterator[Case]:
    """A decode step of 16 streams, and a prefill and a training step of `tokens`.

    A layer keeps only as many of its experts as fit `expert_bytes`, but at least two.
    """
    for mixer in (mixer for mixer in architecture.mixers if type(mixer) in MIXER_CASES):  # The others have no kernel.
        yield from MIXER_CASES[type(mixer)](mixer, backend, tokens)
    if architecture.moe:
        yield from ExpertCases(fitting_experts(architecture, dtype, expert_bytes), dtype, backend, tokens)
    yield from small_cases(architecture, backend)
    yield from cpu_cases(architecture, backend)
    for slot in dense_slots(architecture, backend):
        if not unsupported_linear(slot[0], dtype, backend):
            yield _coded_linear_case(slot, backend, tokens)


def _coded_linear_case(slot: Slot, backend: Backend, tokens: int) -> Case:
    def products(x: jax.Array, words: jax.Array, index: jax.Array, backend: Backend) -> Any:
        product = partial(linear, matrix=Dense(words[:, 0], index, slot), backend=backend)
        out, pull_back = jax.vjp(product, x)
        return product(x[:1]), out, pull_back(x.astype(out.dtype))

    size = slot[0].inputs
    shape = f"1 token, and both passes of {tokens}, {size} x {size}, {slot[0].encoding.name}"
    arguments = Random((tokens, size)), Random((2,), size**-0.5, coded=slot), np.int32(1)
    return Case("coded_linear", shape, *beside_reference(products, backend), arguments, stored=CODED)


def fitting_experts(architecture: Architecture, dtype: DTypeLike, expert_bytes: float) -> Architecture:
    """With as many experts in a layer as fit, but at least two, of which a token chooses the same share."""
    moe = architecture.moe
    assert moe is not None
    fitting = expert_bytes / (3 * moe.width * architecture.hidden * jnp.dtype(dtype).itemsize)
    experts = int(min(moe.experts, max(fitting, 2)))
    fewer = dataclasses.replace(moe, experts=experts, top_k=max(moe.top_k * experts // moe.experts, 1))
    return dataclasses.replace(architecture, moe=fewer)
