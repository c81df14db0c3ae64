"""Calls of every kernel at a model's own sizes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..kernels import expert_train, grouped_matmul, packing
from ..kernels.backend import Backend
from ..kernels.expert_ffn import block_rows, expert_ffn, unsupported_quantised
from ..kernels.expert_ffn.groups import Groups, combine, group_by_expert
from ..kernels.expert_ffn.routed import choose_plan, start_ffn
from ..kernels.expert_train.arrays import Backward, Forward, Inputs
from ..kernels.flash_attention import flash_attention
from ..kernels.linear import native_linear
from ..kernels.miss_copy import Copies, miss_copy
from ..kernels.miss_copy import reference as miss_copy_reference
from ..kernels.numerics import einsum, from_storage
from ..kernels.paged_attention import page_size, paged_attention
from ..kernels.paged_attention.sequences import Sequences
from ..kernels.plans import Plan, skewed_routing
from ..kernels.quantised import BITS, Quantised
from ..models.architecture import Architecture, AttentionSpec
from .arrays import Random
from .tuning.contest import ExpertJob, expert_job

_RANK = 8
_STREAMS = 16


class Case(NamedTuple):
    """`kernel(*arguments)` should equal `reference(*arguments)`. Arguments are `Random`s and index arrays."""

    name: str
    shape: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()
    exact: bool = False  # Every bit must agree.
    link_bytes: int = 0  # That it copies from the host.


def kernel_cases(
    architecture: Architecture, dtype: DTypeLike, backend: Backend, tokens: int, expert_bytes: float = math.inf
) -> Iterator[Case]:
    """A decode step of 16 streams, and a prefill and a training step of `tokens`.

    A layer keeps only as many of its experts as fit `expert_bytes`, but at least two.
    """
    for kind in architecture.attention_kinds:
        yield from _attention_cases(kind, backend, tokens)
    if architecture.moe:
        yield from _expert_cases(fitting_experts(architecture, dtype, expert_bytes), dtype, backend, tokens)
    if backend.name == "native":
        hidden = architecture.hidden
        yield Case(
            "linear",
            f"{_STREAMS} tokens, {hidden} x {hidden}",
            native_linear,
            lambda x, stack, index: einsum("ti,oi->to", x, from_storage(stack[index])),
            (Random((_STREAMS, hidden)), Random((2, hidden, hidden), stored=True), np.int32(1)),
        )


def fitting_experts(architecture: Architecture, dtype: DTypeLike, expert_bytes: float) -> Architecture:
    """With as many experts in a layer as fit, but at least two, of which a token chooses the same share."""
    moe = architecture.moe
    assert moe is not None
    fitting = expert_bytes / (3 * moe.width * architecture.hidden * jnp.dtype(dtype).itemsize)
    experts = int(min(moe.experts, max(fitting, 2)))
    fewer = dataclasses.replace(moe, experts=experts, top_k=max(moe.top_k * experts // moe.experts, 1))
    return dataclasses.replace(architecture, moe=fewer)


def routed_case(job: ExpertJob, plan: Plan, backend: Backend) -> Case:
    """From tokens to their mixtures of experts, as a serving step has it."""

    def mix(x: jax.Array, weights: Any, table: jax.Array, groups: Groups, plan: Plan, backend: Backend) -> jax.Array:
        compute, out = start_ffn(x, groups, plan, job.activation, backend)
        return combine(compute(weights, table, out), jnp.ones(groups.pair_rows.shape), groups)

    reference = partial(mix, plan=plan._replace(form="dispatched"), backend=Backend("xla", backend.platform))
    shape = f"{job.layer.tokens} tokens, {job.layer.top_k} of {job.layer.experts} experts, {plan}"
    return Case(
        "routed_ffn", shape, partial(mix, plan=plan, backend=backend), reference, job.ours(plan, backend).arguments
    )


def _pair(function: Callable[..., Any], backend: Backend) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return partial(function, backend=backend), partial(function, backend=Backend("reference", backend.platform))


def _attention_cases(kind: AttentionSpec, backend: Backend, tokens: int) -> Iterator[Case]:
    heads = f"{kind.heads}/{kind.kv_heads} heads of {kind.head_size}" + (
        f", window {kind.window}" if kind.window else ""
    )
    options, rng = {"scale": kind.head_size**-0.5, "window": kind.window}, np.random.default_rng(0)
    page, longest = page_size(backend), max(tokens, kind.window or 0) + 100
    steps = {f"{_STREAMS} streams": [1] * _STREAMS, f"prefill of {tokens}": [1, tokens - 1]}
    for step, queries in steps.items():
        table = rng.permutation(len(queries) * -(-longest // page)).astype(np.int32).reshape(len(queries), -1)
        lengths = np.linspace(1, longest, len(queries), dtype=np.int32)
        sequences = Sequences(*map(np.asarray, (np.cumsum([0, *queries], dtype=np.int32), lengths, table)))  # pyright: ignore[reportArgumentType]
        cache = Random((2, table.size, 2, page, kind.kv_heads * kind.head_size), stored=True)
        arguments = Random((sum(queries), kind.heads, kind.head_size)), cache, np.int32(1), sequences
        yield Case(
            "paged_attention", f"{step}, {heads}", *_pair(partial(paged_attention, **options), backend), arguments
        )

    def both_passes(qkv: tuple[jax.Array, ...], d_out: jax.Array, segment_ids: jax.Array, backend: Backend) -> Any:
        out, pull_back = jax.vjp(
            lambda q, k, v: flash_attention(q, k, v, segment_ids, backend=backend, **options), *qkv
        )
        return out, pull_back(d_out)

    q, kv = (Random((tokens, count, kind.head_size)) for count in (kind.heads, kind.kv_heads))
    arguments = (q, kv, kv), q, (np.arange(tokens) > tokens // 3).astype(np.int32)
    yield Case("flash_attention", f"both passes of {tokens}, {heads}", *_pair(both_passes, backend), arguments)


def _expert_cases(architecture: Architecture, dtype: DTypeLike, backend: Backend, tokens: int) -> Iterator[Case]:
    moe, hidden, activation = architecture.moe, architecture.hidden, architecture.activation
    assert moe is not None
    rng, experts, top_k = np.random.default_rng(0), moe.experts, moe.top_k
    weights, table = (
        Random((experts, 3, moe.width, hidden), hidden**-0.5, True),
        rng.permutation(experts).astype(np.int32),
    )

    def routed(count: int) -> tuple[str, Groups, Random, Random]:
        ids = skewed_routing(count, top_k, experts)
        rows = block_rows(count, top_k, experts, backend)
        groups = jax.device_get(jax.jit(group_by_expert, static_argnums=(1, 2))(ids, experts, rows))
        shape = f"{count} tokens, {top_k} of {experts} experts of {moe.width} x {hidden}"
        wide, narrow = (Random((*groups.row_tokens.shape, size)) for size in (hidden, moe.width))
        return shape, groups, wide, narrow

    def ffn(x: Any, weights: Any, table: Any, groups: Groups, backend: Backend) -> jax.Array:
        return expert_ffn(x, weights, table, groups, jnp.zeros_like(x), activation=activation, backend=backend)

    def forward(x: Inputs, weights: Any, table: Any, groups: Groups, backend: Backend) -> Forward:
        results = Forward(*map(jnp.zeros_like, x[:2]))
        return expert_train.forward(x, weights, table, groups, results, activation=activation, backend=backend)

    def backward(x: Any, weights: Any, table: Any, groups: Groups, backend: Backend) -> Backward:
        inputs, d_out, d_inner = x
        results = Backward(*map(jnp.zeros_like, (d_out, *itertools.repeat(d_inner, 4))))
        return expert_train.backward(
            inputs, d_out, d_inner, weights, table, groups, results, activation=activation, backend=backend
        )

    def low_rank(rows: jax.Array, factor: jax.Array, groups: Groups, backend: Backend) -> Any:
        low = grouped_matmul.shrink(rows, factor, groups, backend=backend)
        used = (groups.block_experts < experts)[:, None, None]
        expanded = jnp.where(used, grouped_matmul.expand(low, factor, groups, backend=backend), 0)
        return expanded, grouped_matmul.outer(low, rows, groups, backend=backend)

    def on_blocks(name: str, function: Any, shape: str, groups: Groups, operands: Any) -> Case:
        kernel, reference = _pair(function, backend)
        return Case(name, shape, kernel, partial(_block_by_block, reference), (operands, weights, table, groups))

    packs = packing.unsupported(moe.width, hidden, dtype, backend) is None
    packed = dataclasses.replace(weights, packed=True)
    unpack = partial(packing.unpack, width=moe.width, hidden=hidden)

    def packed_ffn(x: Any, packed: jax.Array, table: Any, groups: Groups) -> jax.Array:
        return ffn(x, packing.Packed(packed, moe.width, hidden), table, groups, backend)

    def unpack_all(packed: jax.Array) -> jax.Array:
        return unpack(packed, jnp.arange(experts), jnp.int32(experts), backend=Backend("xla", backend.platform))

    def unpack_then_ffn(x: Any, packed: jax.Array, table: Any, groups: Groups) -> jax.Array:
        return ffn(x, unpack_all(packed), table, groups, backend)

    def serving(shape: str, groups: Groups, wide: Random) -> Iterator[Case]:
        yield on_blocks("expert_ffn", ffn, shape, groups, wide)
        if packs and packing.fuses(backend):
            arguments = wide, packed, table, groups
            yield Case("packed_ffn", shape, packed_ffn, unpack_then_ffn, arguments, exact=True)

    def gathering(count: int) -> Iterator[Case]:
        job = expert_job(architecture, count)
        plan = choose_plan(job.layer, dtype, backend)
        if plan.form == "dispatched":
            return
        case = routed_case(job, plan, backend)
        yield case
        if packs and packing.fuses(backend):
            x, _, *routing = case.arguments
            yield Case(
                "packed_ffn",
                case.shape,
                lambda x, packed, *rest: case.kernel(x, packing.Packed(packed, moe.width, hidden), *rest),
                lambda x, packed, *rest: case.kernel(x, unpack_all(packed), *rest),
                (x, packed, *routing),
                exact=True,
            )

    yield from gathering(_STREAMS)
    yield from gathering(tokens)
    yield from serving(*routed(_STREAMS)[:3])
    shape, groups, wide, narrow = routed(tokens)
    inputs: Any = Inputs._make((wide, narrow, narrow))
    yield from serving(shape, groups, wide)
    passes = [
        on_blocks("expert_forward", forward, shape, groups, inputs),
        on_blocks("expert_backward", backward, shape, groups, (inputs, wide, narrow)),
    ]
    yield from passes
    for bits in BITS.values():
        if not unsupported_quantised(moe.width, hidden, dtype, bits, backend):
            for job in (expert_job(architecture, count) for count in (_STREAMS, tokens)):
                case = routed_case(job, choose_plan(job.layer, dtype, backend), backend)
                yield _quantised("quantised_ffn", case, bits)
        if not expert_train.unsupported_quantised(moe.width, hidden, dtype, bits, backend):
            yield from (_quantised(case.name.replace("expert", "quantised"), case, bits) for case in passes)
    factor = Random((experts, _RANK, hidden))
    yield Case("grouped_matmul", f"{shape}, rank {_RANK}", *_pair(low_rank, backend), (wide, factor, groups))
    copies = Copies._make((table, table[::-1], np.int32(experts // 2)))
    for slots in (weights, packed) if packs else (weights,):
        yield Case(
            "miss_copy",
            f"{experts // 2} {'packed ' * slots.packed}experts of {moe.width} x {hidden}",
            partial(miss_copy, backend=backend),
            lambda pool, slots, copies: miss_copy_reference.miss_copy(
                jax.device_put(pool, jax.memory.Space.Device), slots, *copies
            ),
            (dataclasses.replace(slots, on_host=True), slots, copies),
            donated=(1,),
            exact=True,
            link_bytes=0 if slots.packed else experts // 2 * 3 * moe.width * hidden * jnp.dtype(dtype).itemsize,
        )
    if packs:
        arguments = packed, table[:2], np.int32(2)
        yield Case("unpack", f"2 experts of {moe.width} x {hidden}", *_pair(unpack, backend), arguments, exact=True)


def _quantised(name: str, case: Case, bits: int) -> Case:
    """`case`, whose second argument is the weights, with those quantised."""
    operands, weights, *routing = case.arguments

    def reading_words(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda operands, words, *rest: function(operands, Quantised(words, weights.shape[2], bits), *rest)

    arguments = operands, dataclasses.replace(weights, bits=bits), *routing
    return Case(name, f"{case.shape}, int{bits}", reading_words(case.kernel), reading_words(case.reference), arguments)


def _block_by_block(reference: Callable[..., Any], operands: Any, weights: Any, table: Any, groups: Groups) -> Any:
    """A reference gathers an expert for every block, which at real sizes fits memory only one block at a time."""

    def one_block(block: Any) -> Any:
        its_operands, expert = jax.tree.map(lambda x: x[None], block)
        return jax.tree.map(
            lambda x: x[0], reference(its_operands, weights, table, groups._replace(block_experts=expert))
        )

    return jax.lax.map(one_block, (operands, groups.block_experts))
