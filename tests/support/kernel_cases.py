"""Inputs and NumPy oracles that the tests of every back end share."""

import jax
import jax.numpy as jnp
import numpy as np

from pagedmoe.kernels.backend import COMPILER_OPTIONS
from pagedmoe.kernels.expert_ffn import block_rows
from pagedmoe.kernels.expert_ffn.groups import combine, group_by_expert
from pagedmoe.kernels.expert_ffn.routed import start_ffn
from pagedmoe.kernels.numerics import SILU, Activation, to_storage
from pagedmoe.kernels.paged_attention import cache_width, page_size, paged_attention
from pagedmoe.kernels.paged_attention.sequences import Sequences
from pagedmoe.kernels.plans import Plan

CLAMPED = Activation(1.702, 0, 1.25, 1)  # gpt-oss's, with a limit that many values pass.
GROUP_SIZES = {"empty": [0, 0, 0], "single_row": [0, 1, 0], "skewed": [0, 1, 17, 0, 110]}


def assert_close(actual, expected, dtype):
    """Within a few roundings of `dtype`, relative to the largest expected value."""
    tolerance = (2e-5 if dtype == jnp.float32 else 2**-6) * max(np.abs(expected).max(), 1e-3)
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, atol=tolerance, rtol=0)


def joined(gate, up, activation, xp=np):
    if activation == CLAMPED:
        gate = xp.minimum(gate, 1.25)
        return gate / (1 + xp.exp(-1.702 * gate)) * (xp.clip(up, -1.25, 1.25) + 1)
    if activation == SILU:
        return gate / (1 + xp.exp(-gate)) * up
    return 0.5 * gate * (1 + xp.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up


def gated_ffn(x, expert, activation):
    return joined(x @ expert[0].T, x @ expert[1].T, activation) @ expert[2]


def check_expert_ffn(backend, sizes, *, width, hidden, dtype, activation=SILU, plan=None):
    """Two waves through a shuffled table must give the oracle's values, and the same bits as one wave."""
    rng = np.random.default_rng(0)
    experts = len(sizes)
    ids = rng.permutation(np.repeat(np.arange(experts + 1), [*sizes, 3])).astype(np.int32)  # Three padding tokens.
    x = jnp.asarray(rng.normal(size=(len(ids), hidden)), dtype)
    weights = jnp.asarray(rng.normal(size=(experts + 2, 3, width, hidden)) / np.sqrt(hidden), dtype)
    table = rng.permutation(experts + 2)[:experts].astype(np.int32)
    plan = plan or Plan("dispatched", block_rows(len(ids), 1, experts, backend))

    @jax.jit(compiler_options=COMPILER_OPTIONS)
    def run(x, ids, weights, tables):
        groups = group_by_expert(ids[:, None], experts, plan.block_rows)
        compute, out = start_ffn(x, groups, plan, activation, backend)
        out, _ = jax.lax.scan(
            lambda out, wave: (compute(weights, wave, out), None), jnp.full_like(out, jnp.nan), tables
        )
        return combine(out, jnp.ones((len(ids), 1)), groups)

    stored, first = to_storage(weights, backend.storage_dtype(dtype)), np.arange(experts) < 2
    in_waves = run(x, ids, stored, np.stack([np.where(first, table, -1), np.where(first, -1, table)]))
    at_once = run(x, ids, stored, np.stack([table, np.full_like(table, -1)]))
    expected = np.zeros(x.shape)
    for expert in range(experts):
        matrices = np.asarray(weights[table[expert]], np.float64)
        expected[ids == expert] = gated_ffn(np.asarray(x, np.float64)[ids == expert], matrices, activation)
    assert_close(in_waves, expected, dtype)
    np.testing.assert_array_equal(in_waves, at_once)


def check_paged_attention(
    backend,
    lengths,
    *,
    heads,
    kv_heads,
    head_size,
    dtype,
    window=None,
    padding=3,
    kv_dtype=None,
    sinks=False,
    latent=None,
):
    """`lengths` holds (queries, cached tokens including those) for each sequence. Pages are shuffled."""
    rng = np.random.default_rng(0)
    page = page_size(backend)
    per_sequence = max(-(-length // page) for _, length in lengths) + 1
    table = rng.permutation(len(lengths) * per_sequence).reshape(len(lengths), per_sequence).astype(np.int32)
    rows, unit = (1, 1) if latent else (2, head_size)
    shape = 2, table.size, rows, page, cache_width(kv_heads * head_size, unit, backend)
    cache, sinks = (
        jnp.asarray(rng.normal(size=shape), kv_dtype or dtype),
        np.linspace(-1, 7, heads, dtype=np.float32) if sinks else None,
    )
    starts = np.cumsum([0] + [queries for queries, _ in lengths], dtype=np.int32)
    q = jnp.asarray(rng.normal(size=(starts[-1] + padding, heads, head_size)), dtype)
    scale = 2 / np.sqrt(head_size)

    expected, exact_q, exact_cache = (
        np.zeros(q[..., :latent].shape),
        np.asarray(q, np.float64),
        np.asarray(cache[1], np.float64),
    )
    for index, (queries, length) in enumerate(lengths):
        k, v = (
            exact_cache[table[index], part, :, : kv_heads * head_size].reshape(-1, kv_heads, head_size)
            for part in (0, -1)
        )
        k, v = (np.repeat(part, heads // kv_heads, axis=1) for part in (k, v))
        for token, position in enumerate(range(length - queries, length), starts[index]):
            seen = slice(max(0, position + 1 - (window or length)), position + 1)
            weights = np.exp(np.einsum("hd,nhd->hn", exact_q[token], k[seen]) * scale)
            total = weights.sum(1) + (0 if sinks is None else np.exp(sinks))
            expected[token] = np.einsum("hn,nhd->hd", weights / total[:, None], v[seen, :, :latent])
        if window:  # The engine gives pages before the window to other sequences.
            table[index, : max(0, length - queries - window + 1) // page] = 0

    sequences = Sequences(starts, np.array([length for _, length in lengths], np.int32), table)
    run = jax.jit(
        lambda *args: paged_attention(
            *args, scale=float(scale), window=window, backend=backend, kv_heads=kv_heads, sinks=sinks, latent=latent
        )
    )
    stored = to_storage(cache, backend.storage_dtype(cache.dtype))
    assert_close(run(q, stored, np.int32(1), sequences), expected, dtype)
