"""Calls of the GPU kernels that stand for many of XLA's small ops: norms, routing and the pager's decisions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels import norms, routing
from ...kernels.backend import Backend
from ...kernels.expert_ffn.groups import group_by_expert
from ...kernels.linear.matrix import Dense
from ...kernels.paged_attention import arrange, attend_step, page_size
from ...kernels.paged_attention.sequences import Sequences
from ...paging.policies.base import Usage
from ...paging.policies.lru import LeastRecentlyUsed
from ...paging.policies.successors import Successors
from ...paging.slots import SlotCache, run_waves
from ..architecture import Architecture, MoeSpec
from ..network.attention import AttentionSpec
from .arrays import Case, Random

_BLOCK_ROWS, _STEPS = 16, 4


def small_cases(architecture: Architecture, backend: Backend) -> Iterator[Case]:
    if norms.has_kernels(backend):
        yield _products_case(architecture.hidden, backend)
        yield from (_heads_case(x, backend) for x in architecture.mixers if isinstance(x, AttentionSpec))
    for tokens in (1, 16, 256):
        if (moe := architecture.moe) and routing.has_kernel(tokens * moe.top_k, backend):
            yield from _routing_cases(moe, tokens, backend)


def _beside_xla(function: Any, backend: Backend) -> tuple[Any, Any]:
    return partial(function, backend=backend), partial(function, backend=backend.without("norms", ""))


def _products_case(hidden: int, backend: Backend) -> Case:
    def project(x: jax.Array, scales: jax.Array, stack: jax.Array, index: jax.Array, backend: Backend) -> Any:
        matrices = Dense(stack, index), Dense(stack, 1 - index)
        return norms.project(x, norms.RmsNorm(1e-6, scales, index), matrices, x.dtype, backend)

    arguments = Random((norms.FEW_TOKENS, hidden)), Random((2, hidden)), Random((2, 1020, hidden)), np.int32(1)
    return Case("norms", f"{norms.FEW_TOKENS} tokens, 2 x 1020 x {hidden}", *_beside_xla(project, backend), arguments)


def _heads_case(kind: AttentionSpec, backend: Backend) -> Case:
    tokens, size, page = 16, kind.head_size, page_size(backend)

    def step(qkv: Any, scales: Any, angles: jax.Array, cache: jax.Array, sequences: Any, backend: Backend) -> Any:
        own = norms.RmsNorm(1e-6, scales, 0), norms.RmsNorm(1e-6, scales, 1), None
        heads = norms.Heads(qkv, own, *(turn(angles.astype(jnp.float32)) for turn in (jnp.cos, jnp.sin)))
        arranged = arrange(sequences, qkv[0].shape, kind.kv_heads, backend)
        return attend_step(heads, cache, jnp.int32(1), arranged, scale=size**-0.5, window=kind.window, backend=backend)

    q, kv = (Random((tokens, count, size)) for count in (kind.heads, kind.kv_heads))
    table = np.arange(16, dtype=np.int32).reshape(2, -1)
    sequences = Sequences._make((np.array([0, 1, 14], np.int32), np.array([7 * page, page + 5], np.int32), table))
    cache = Random((2, table.size, *kind.state.page_shape(backend)))
    arguments = (q, kv, kv), Random((2, size)), Random((tokens, 1, len(kind.rope.frequencies))), cache, sequences
    return Case("norms", f"{kind.heads}/{kind.kv_heads} heads of {size}", *_beside_xla(step, backend), arguments)


def _routing_cases(moe: MoeSpec, tokens: int, backend: Backend) -> Iterator[Case]:
    """A few steps of one layer. The default policy's near ties could go either way, so slots are compared under LRU."""
    policy, quota = Successors(), max(moe.experts // 4, 1)

    def route(logits: jax.Array, ours: bool) -> tuple[Any, Any, Any]:
        rule = routing.Softmax(logits.astype(jnp.float32), moe.top_k, True)
        if not ours:
            return (choices := routing.choose(rule)), group_by_expert(choices[0], moe.experts, _BLOCK_ROWS), None
        sizes = jnp.zeros((1, moe.experts), jnp.int32)
        found = routing.route(rule, jnp.int32(tokens), jnp.int32(0), sizes, _BLOCK_ROWS, backend)
        return found.choices, found.groups, found.work

    def steps(logits: jax.Array, ours: bool, exact: bool) -> Any:
        from ...paging.gpu.waves import plan_waves  # Pallas is slow to import.

        own: Any = LeastRecentlyUsed() if exact else policy

        def step(cache: SlotCache, logits: jax.Array) -> tuple[SlotCache, Any]:
            (ids, gates), groups, work = route(logits, ours)
            usage, layer = Usage(ids, groups.sizes, logits.astype(jnp.float32)), jnp.int32(0)
            if ours:
                (*_, misses), cache = plan_waves(cache, layer, usage, work, own, quota, halved=tokens > 1)
            else:
                state = own.observe(cache.layer_state(layer), usage)
                planning = cache.owners[layer], cache.quotas[layer], quota, usage, partial(own.priority, state)
                _, owners, misses = run_waves(*planning, lambda *_: None, None, branch=False)
                cache = cache.with_layer_state(layer, state)._replace(owners=owners[None])
            return cache, (groups, cache.owners, misses) if exact else (gates, *cache.policy_state[:2])

        empty = jnp.full((1, moe.experts), -1, jnp.int32)
        return jax.lax.scan(step, SlotCache._make((None, empty, jnp.int32([quota]), own.init(1, moe.experts))), logits)[
            1
        ]

    for exact in (True, False):
        shape = f"{'slots' if exact else 'gates and history'} of {tokens} tokens, {moe.top_k} of {moe.experts} experts"
        pair = (partial(steps, ours=ours, exact=exact) for ours in (True, False))
        yield Case("routing", shape, next(pair), next(pair), (Random((_STEPS, tokens, moe.experts)),), exact=exact)
