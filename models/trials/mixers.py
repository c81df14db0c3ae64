"""Calls of each mixer's kernels: a decode step, a prefill, and both passes of training."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels import delta_rule, delta_training, indexed_attention
from ...kernels.backend import Backend
from ...kernels.delta_rule.inputs import Inputs
from ...kernels.flash_attention import flash_attention
from ...kernels.indexed_attention.rows import Queries, Rows
from ...kernels.numerics import from_storage, to_storage
from ...kernels.paged_attention import page_size, paged_attention
from ...kernels.paged_attention.sequences import Sequences, locate_tokens
from ..network.attention import AttentionSpec
from ..network.indexed import IndexedSpec
from ..network.latent import LatentSpec
from ..network.recurrence import DeltaSpec
from ..state import Pages
from .arrays import STREAMS, Case, Random, beside_reference


def _attention_cases(kind: AttentionSpec, backend: Backend, tokens: int) -> Iterator[Case]:
    traits = f", window {kind.window}" * bool(kind.window) + ", sinks" * kind.sinks
    about, sinks = f"{kind.heads}/{kind.kv_heads} heads of {kind.head_size}{traits}", None
    if kind.sinks:
        sinks = np.linspace(-2, 8, kind.heads, dtype=np.float32)
    query = kind.heads, kind.head_size
    yield from _serving_cases(about, query, kind.state, backend, tokens, kv_heads=kind.kv_heads, sinks=sinks)
    sizes = kind.heads, kind.kv_heads, kind.head_size
    yield _training_case(about, sizes, backend, tokens, window=kind.window, sinks=sinks)


def _latent_cases(kind: LatentSpec, backend: Backend, tokens: int) -> Iterator[Case]:
    about, query = f"{kind.heads} heads on latents of {kind.state.width}", (kind.heads, kind.state.width)
    yield from _serving_cases(about, query, kind.state, backend, tokens, latent=kind.rank)
    sizes = kind.heads, kind.heads, kind.expanded_size
    yield _training_case(f"{kind.heads} heads of {kind.expanded_size}", sizes, backend, tokens, window=None)


def _delta_cases(kind: DeltaSpec, backend: Backend, tokens: int) -> Iterator[Case]:
    """Each back end orders a block in its own way, so a case checks one by going on from it."""
    sizes = kind.sizes
    heads = f"{sizes.value_heads}/{sizes.key_heads} heads of {sizes.key_size} x {sizes.value_size}"

    def inputs_of(channels: jax.Array, rest: Any) -> Inputs:
        weights, a, b = (x.astype(jnp.float32) for x in rest)
        return Inputs(channels, weights, -jnp.exp(2 * a - 3), jax.nn.sigmoid(b))

    def drawn(count: int) -> tuple[Random, Any]:
        gate = Random((count, sizes.value_heads))
        return Random((count, sizes.channels)), (Random((sizes.taps, sizes.channels), 0.5), gate, gate)

    def both_passes(channels: jax.Array, rest: Any, d_out: jax.Array, segments: jax.Array, backend: Backend) -> Any:
        over = partial(delta_training.over_segments, segments=segments, sizes=sizes, backend=backend)
        out, pull_back = jax.vjp(over, inputs_of(channels, rest))
        return out, pull_back(d_out)

    def two_steps(channels: jax.Array, rest: Any, steps: list[Sequences], backend: Backend) -> list[jax.Array]:
        inputs, outs = inputs_of(channels, rest), []
        cache = jnp.zeros((2, len(steps[0].kv_lengths), *sizes.block_shape))
        for sequences in steps:
            arranged = delta_rule.arrange(sequences, len(channels), backend)
            out, cache = delta_rule.step(inputs, cache, jnp.int32(1), arranged, sizes, backend)
            outs.append(out)
        return outs

    for step, queries in {f"{STREAMS} streams": [1] * STREAMS, f"prefill of {tokens}": [1, tokens - 1]}.items():
        starts, blocks = np.cumsum([0, *queries], dtype=np.int32), np.arange(len(queries), dtype=np.int32)
        ends = (count * np.diff(starts) for count in (1, 2))
        steps = [Sequences._make((starts, end, np.stack([blocks, end, blocks], 1))) for end in ends]
        arguments = *drawn(sum(queries)), steps
        yield Case("delta_rule", f"{step} twice, {heads}", *beside_reference(two_steps, backend), arguments)
    arguments = *drawn(tokens), Random((tokens, sizes.value_heads, sizes.value_size)), _two_examples(tokens)
    yield Case(
        "delta_training", f"both passes of {tokens}, {heads}", *beside_reference(both_passes, backend), arguments
    )


def _indexed_cases(kind: IndexedSpec, backend: Backend, tokens: int) -> Iterator[Case]:
    """The indexer gets whole numbers. Its scores are then exact, so a kernel must select what the reference does."""
    sizes = kind.sizes

    def attend(heads: jax.Array, index: jax.Array, cache: jax.Array, sequences: Sequences, backend: Backend) -> Any:
        values = from_storage(cache)
        cache = to_storage(values.astype(jnp.float32).round().astype(values.dtype), cache.dtype)
        queries = Queries(heads, index.round(), *locate_tokens(sequences, len(heads))[:2])
        rows = Rows.of(cache, jnp.int32(1), sequences.page_table)
        return indexed_attention.attend(queries, rows, sizes, kind.attention.scale, backend)

    if not backend.has_kernel("indexed_attention"):
        return
    about = f"{sizes.heads}/{sizes.kv_heads} heads of {sizes.head_size}, {sizes.budget} groups of {sizes.group}"
    for step, sequences, cache in _steps(kind.state, backend, tokens, max(tokens, 2 * sizes.budget * sizes.group)):
        count = int(sequences.query_starts[-1])
        # Large queries give a few keys most of the weight, so a wrong selection shows.
        given = Random((count, sizes.heads, sizes.head_size), 4), Random((count, sizes.index_heads, sizes.index_size))
        for fp8 in (False, True) if len(sequences.kv_lengths) == STREAMS else (False,):
            shape, arguments = f"{step}, {about}{', fp8' * fp8}", (dataclasses.replace(cache, fp8=fp8), sequences)
            yield Case("indexed_attention", shape, *beside_reference(attend, backend), (*given, *arguments))


MIXER_CASES: dict[type, Callable[..., Iterator[Case]]] = {
    AttentionSpec: _attention_cases,
    LatentSpec: _latent_cases,
    DeltaSpec: _delta_cases,
    IndexedSpec: _indexed_cases,
}


def _steps(state: Pages, backend: Backend, tokens: int, reach: int) -> Iterator[tuple[str, Sequences, Random]]:
    """A decode step and a prefill, each with a cache of two layers. The longest sequence goes past `reach`."""
    page, longest, rng = page_size(backend), reach + 100, np.random.default_rng(0)
    for step, queries in {f"{STREAMS} streams": [1] * STREAMS, f"prefill of {tokens}": [1, tokens - 1]}.items():
        table = rng.permutation(len(queries) * -(-longest // page)).astype(np.int32).reshape(len(queries), -1)
        lengths = np.linspace(1, longest, len(queries), dtype=np.int32)
        cache = Random((2, table.size, *state.page_shape(backend)), stored=True)
        yield step, Sequences._make((np.cumsum([0, *queries], dtype=np.int32), lengths, table)), cache


def _serving_cases(
    about: str, query: tuple[int, int], state: Pages, backend: Backend, tokens: int, **options: Any
) -> Iterator[Case]:
    def attend(*arguments: Any, backend: Backend) -> jax.Array:
        return paged_attention(*arguments, scale=query[1] ** -0.5, window=state.window, backend=backend, **options)

    for step, sequences, cache in _steps(state, backend, tokens, max(tokens, state.window or 0)):
        count, pair = int(sequences.query_starts[-1]), beside_reference(attend, backend)
        arguments = Random((count, *query)), cache, np.int32(1), sequences
        yield Case("paged_attention", f"{step}, {about}", *pair, arguments)
        if backend.is_pallas("paged_attention") and len(sequences.kv_lengths) == STREAMS:
            arguments = arguments[0], dataclasses.replace(cache, fp8=True), *arguments[2:]
            yield Case("fp8_attention", f"{step}, {about}", *pair, arguments, stored="fp8")


def _training_case(about: str, sizes: tuple[int, int, int], backend: Backend, tokens: int, **options: Any) -> Case:
    def both_passes(qkv: tuple[jax.Array, ...], d_out: jax.Array, segment_ids: jax.Array, backend: Backend) -> Any:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return flash_attention(q, k, v, segment_ids, scale=sizes[2] ** -0.5, backend=backend, **options)

        out, pull_back = jax.vjp(attend, *qkv)
        return out, pull_back(d_out)

    q, kv = (Random((tokens, count, sizes[2])) for count in sizes[:2])
    arguments = (q, kv, kv), q, _two_examples(tokens)
    return Case(
        "flash_attention", f"both passes of {tokens}, {about}", *beside_reference(both_passes, backend), arguments
    )


def _two_examples(tokens: int) -> np.ndarray:
    return (np.arange(tokens) > tokens // 3).astype(np.int32)
