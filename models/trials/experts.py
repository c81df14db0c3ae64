"""Calls of every kernel that computes or moves experts, in each format that it can take them in."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ...kernels import expert_train, grouped_matmul, packing
from ...kernels.backend import Backend
from ...kernels.expert_ffn import block_rows, expert_ffn, unsupported_coded, unsupported_quantised
from ...kernels.expert_ffn.groups import Groups
from ...kernels.expert_ffn.routed import choose_plan
from ...kernels.expert_train.arrays import Backward, Forward, Inputs
from ...kernels.formats.quantised import BITS
from ...kernels.miss_copy import Copies, miss_copy
from ...kernels.miss_copy import reference as miss_copy_reference
from ..architecture import Architecture
from . import in_place
from .arrays import STREAMS, Case, Random, beside_reference
from .coded import expert_slots
from .routed import expert_layer, routed_case, skewed_groups
from .stored import CODED, PACKED, with_coded, with_packed, with_quantised

_RANK = 8


class _Blocks(NamedTuple):
    """Some tokens, dispatched."""

    shape: str
    groups: Groups
    wide: Random  # Rows of the hidden size.
    narrow: Random  # Rows of the experts' width.


class ExpertCases:
    """For a decode step, and a prefill and a training step of `tokens`."""

    def __init__(self, architecture: Architecture, dtype: DTypeLike, backend: Backend, tokens: int) -> None:
        assert architecture.moe is not None
        self._architecture, self._moe, self._dtype, self._backend = architecture, architecture.moe, dtype, backend
        self._tokens, self._sizes = tokens, (self._moe.width, architecture.hidden)
        self._weights = Random((self._moe.experts, 3, *self._sizes), architecture.hidden**-0.5, True)
        self._table = np.random.default_rng(0).permutation(self._moe.experts).astype(np.int32)
        self._packs = packing.unsupported(*self._sizes, dtype, backend) is None
        self._served_bits = [] if unsupported_quantised(*self._sizes, dtype, backend) else list(BITS)
        self._coded = expert_slots(architecture, dtype, backend)

    def __iter__(self) -> Iterator[Case]:
        blocks = self._dispatched(self._tokens)
        passes = self._passes(blocks)
        for case in self._serving(blocks):
            yield case
            if self._packs and packing.fuses(self._backend):
                yield with_packed(case, self._backend)
        yield from passes
        yield from self._in_other_formats(passes)
        yield from self._in_place()
        yield from self._grouped_products(blocks)
        yield from self._moves()

    def _serving(self, blocks: _Blocks) -> Iterator[Case]:
        def ffn(x: Any, weights: Any, table: Any, groups: Groups, backend: Backend) -> jax.Array:
            activation = self._architecture.activation
            return expert_ffn(x, weights, table, groups, jnp.zeros_like(x), activation=activation, backend=backend)

        yield from (case for case in self._as_served(self._backend) if case.name == "routed_ffn")
        yield from (self._on_blocks("expert_ffn", ffn, own, own.wide) for own in (self._dispatched(STREAMS), blocks))

    def _passes(self, blocks: _Blocks) -> list[Case]:
        activation, inputs = self._architecture.activation, Inputs._make((blocks.wide, blocks.narrow, blocks.narrow))

        def forward(x: Inputs, weights: Any, table: Any, groups: Groups, backend: Backend) -> Forward:
            results = Forward(*map(jnp.zeros_like, x[:2]))
            return expert_train.forward(x, weights, table, groups, results, activation=activation, backend=backend)

        def backward(x: Any, weights: Any, table: Any, groups: Groups, backend: Backend) -> Backward:
            inputs, d_out, d_inner = x
            results = Backward(*map(jnp.zeros_like, (d_out, *itertools.repeat(d_inner, 4))))
            return expert_train.backward(
                inputs, d_out, d_inner, weights, table, groups, results, activation=activation, backend=backend
            )

        return [
            self._on_blocks("expert_forward", forward, blocks, inputs),
            self._on_blocks("expert_backward", backward, blocks, (inputs, blocks.wide, blocks.narrow)),
        ]

    def _in_other_formats(self, passes: list[Case]) -> Iterator[Case]:
        dtype, backend, coded = self._dtype, self._backend, self._coded
        if self._packs and packing.fuses(backend, under_lora=True):
            yield from (with_packed(case, backend, case.name.replace("expert", PACKED)) for case in passes)
        for name in BITS:
            if name in self._served_bits:
                yield from self._as_served(backend.lacking("tall"), name)
            if not expert_train.unsupported_quantised(*self._sizes, dtype, backend):
                yield from (with_quantised(case.name.replace("expert", "quantised"), case, name) for case in passes)
        if coded and not any(unsupported_coded(slot, dtype, backend) for slot in coded):
            yield from self._as_served(backend.unfused, CODED)
            yield from (with_coded(case.name.replace("expert", CODED), case, coded) for case in passes)

    def _in_place(self) -> Iterator[Case]:
        architecture, dtype, backend = self._architecture, self._dtype, self._backend
        if in_place.applies(architecture, dtype, backend):
            kinds = [(stored, ()) for stored in (None, *[PACKED] * self._packs, *self._served_bits)]
            coded = [(CODED, [slot]) for slot in self._coded if not unsupported_coded(slot, dtype, backend)]
            for stored, own in kinds + coded:
                yield in_place.in_place_case(routed_case(architecture, STREAMS, in_place.PLAN, backend, stored, own))

    def _grouped_products(self, blocks: _Blocks) -> Iterator[Case]:
        (shape, groups, wide, narrow), experts, (width, hidden) = blocks, self._moe.experts, self._sizes

        def low_rank(rows: jax.Array, factor: jax.Array, groups: Groups, backend: Backend) -> Any:
            low = grouped_matmul.shrink(rows, factor, groups, backend=backend)
            used = (groups.block_experts < experts)[:, None, None]
            expanded = jnp.where(used, grouped_matmul.expand(low, factor, groups, backend=backend), 0)
            return expanded, grouped_matmul.outer(low, rows, groups, backend=backend)

        factor = Random((experts, _RANK, hidden))
        of_factors, outer = (beside_reference(each, self._backend) for each in (low_rank, grouped_matmul.outer))
        yield Case("grouped_matmul", f"{shape}, rank {_RANK}", *of_factors, (wide, factor, groups))
        yield Case("grouped_matmul", f"{shape}, the gradient of {width} x {hidden}", *outer, (narrow, wide, groups))

    def _moves(self) -> Iterator[Case]:
        """The miss copy of half of the experts, and unpacking."""
        weights, table, count, (width, hidden) = self._weights, self._table, self._moe.experts // 2, self._sizes
        formats = {None: weights} | ({PACKED: dataclasses.replace(weights, packed=True)} if self._packs else {})
        formats |= {CODED: dataclasses.replace(weights, coded=self._coded[0])} if self._coded else {}
        formats |= {name: dataclasses.replace(weights, bits=bits) for name, bits in BITS.items()}
        for stored, slots in formats.items():
            yield Case(
                "miss_copy",
                f"{count} {stored or 'plain'} experts of {width} x {hidden}",
                partial(miss_copy, backend=self._backend),
                lambda pool, slots, copies: miss_copy_reference.miss_copy(
                    jax.device_put(pool, jax.memory.Space.Device), slots, *copies
                ),
                (dataclasses.replace(slots, on_host=True), slots, Copies._make((table, table[::-1], np.int32(count)))),
                donated=(1,),
                exact=True,
                link_bytes=0 if stored else count * 3 * width * hidden * jnp.dtype(self._dtype).itemsize,
                stored=stored,
            )
        if self._packs and packing.has_kernel(self._backend):
            pair = beside_reference(partial(packing.unpack, width=width, hidden=hidden), self._backend)
            arguments = formats[PACKED], table[:2], np.int32(2)
            yield Case("unpack", f"2 experts of {width} x {hidden}", *pair, arguments, exact=True, stored=PACKED)

    def _as_served(self, chooser: Backend, stored: str | None = None) -> Iterator[Case]:
        """By the plans that `chooser` has."""
        for count in (STREAMS, self._tokens):
            plan = choose_plan(expert_layer(self._architecture, count), self._dtype, chooser)
            yield routed_case(self._architecture, count, plan, self._backend, stored, self._coded)

    def _dispatched(self, count: int) -> _Blocks:
        top_k, experts, (width, hidden) = self._moe.top_k, self._moe.experts, self._sizes
        groups = skewed_groups(count, top_k, experts, block_rows(count, top_k, experts, self._backend))
        wide, narrow = (Random((*groups.row_tokens.shape, size)) for size in (hidden, width))
        return _Blocks(f"{count} tokens, {top_k} of {experts} experts of {width} x {hidden}", groups, wide, narrow)

    def _on_blocks(self, name: str, function: Any, blocks: _Blocks, operands: Any) -> Case:
        kernel, reference = beside_reference(function, self._backend)
        arguments = operands, self._weights, self._table, blocks.groups
        return Case(name, blocks.shape, kernel, partial(_block_by_block, reference), arguments)


def _block_by_block(reference: Callable[..., Any], operands: Any, weights: Any, table: Any, groups: Groups) -> Any:
    """A reference gathers an expert for every block, which at real sizes fits memory only one block at a time."""

    def one_block(block: Any) -> Any:
        its_operands, expert = jax.tree.map(lambda x: x[None], block)
        return jax.tree.map(
            lambda x: x[0], reference(its_operands, weights, table, groups._replace(block_experts=expert))
        )

    return jax.lax.map(one_block, (operands, groups.block_experts))
