"""Calls of every kernel at a model's own sizes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ...kernels import expert_train, grouped_matmul, packing
from ...kernels.backend import Backend
from ...kernels.expert_ffn import block_rows, expert_ffn, unsupported_coded, unsupported_quantised
from ...kernels.expert_ffn.groups import Groups, combine, group_by_expert
from ...kernels.expert_ffn.routed import choose_plan, start_ffn
from ...kernels.expert_train.arrays import Backward, Forward, Inputs
from ...kernels.formats.coded import Coded
from ...kernels.formats.coded.layout import Slot
from ...kernels.formats.quantised import BITS, Quantised
from ...kernels.linear import linear
from ...kernels.linear import unsupported as unsupported_linear
from ...kernels.linear.matrix import Dense
from ...kernels.miss_copy import Copies, miss_copy
from ...kernels.miss_copy import reference as miss_copy_reference
from ...kernels.numerics import einsum, from_storage
from ...kernels.plans import ExpertLayer, Plan, skewed_routing
from ..architecture import Architecture
from . import in_place
from .arrays import STREAMS, Case, Random, beside_reference, expert_layer
from .coded import dense_slots, expert_slots
from .mixers import MIXER_CASES
from .small_kernels import small_cases

PACKED, CODED = "packed", "coded"

_RANK = 8


def kernel_cases(
    architecture: Architecture, dtype: DTypeLike, backend: Backend, tokens: int, expert_bytes: float = math.inf
) -> Iterator[Case]:
    """A decode step of 16 streams, and a prefill and a training step of `tokens`.

    A layer keeps only as many of its experts as fit `expert_bytes`, but at least two.
    """
    for mixer in (mixer for mixer in architecture.mixers if type(mixer) in MIXER_CASES):  # The others have no kernel.
        yield from MIXER_CASES[type(mixer)](mixer, backend, tokens)
    if architecture.moe:
        yield from _expert_cases(fitting_experts(architecture, dtype, expert_bytes), dtype, backend, tokens)
    yield from small_cases(architecture, backend)
    if backend.name == "native":
        hidden = architecture.hidden
        yield Case(
            "linear",
            f"{STREAMS} tokens, {hidden} x {hidden}",
            lambda x, stack, index: linear(x, Dense(stack, index), backend),
            lambda x, stack, index: einsum("ti,oi->to", x, from_storage(stack[index])),
            (Random((STREAMS, hidden)), Random((2, hidden, hidden), stored=True), np.int32(1)),
        )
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


def routed_arguments(layer: ExpertLayer, plan: Plan) -> tuple[Random, Random, np.ndarray, Groups]:
    """The tokens, weights, table and groups of a step whose routing is skewed."""
    tokens, top_k, experts, width, hidden, _ = layer
    weights, ids = Random((experts, 3, width, hidden), hidden**-0.5, True), skewed_routing(tokens, top_k, experts)
    groups = jax.device_get(jax.jit(group_by_expert, static_argnums=(1, 2))(ids, experts, plan.block_rows))
    return Random((tokens, hidden)), weights, np.arange(experts, dtype=np.int32), groups


def routed_case(
    architecture: Architecture,
    tokens: int,
    plan: Plan,
    backend: Backend,
    stored: str | None = None,
    slots: Sequence[Slot] = (),
) -> Case:
    """From tokens to their mixtures of experts, as a serving step has it. `stored` is as in `Case`.

    Coded experts are tried in each of `slots`.
    """

    def mix(x: jax.Array, weights: Any, table: jax.Array, groups: Groups, plan: Plan, backend: Backend) -> jax.Array:
        compute, out = start_ffn(x, groups, plan, architecture.activation, backend)
        return combine(compute(weights, table, out), jnp.ones(groups.pair_rows.shape), groups)

    layer = expert_layer(architecture, tokens)
    case = Case(
        routed_name(plan, stored),
        f"{tokens} tokens, {layer.top_k} of {layer.experts} experts, {plan}",
        partial(mix, plan=plan, backend=backend),
        partial(mix, plan=plan._replace(form="dispatched"), backend=Backend("xla", backend.platform)),
        routed_arguments(layer, plan),
    )
    if stored is None:
        return case
    if stored == CODED:
        return _coded(case.name, case, slots)
    return _packed(case, backend) if stored == PACKED else _quantised(case.name, case, stored)


def routed_name(plan: Plan, stored: str | None) -> str:
    if stored is None:
        return "expert_ffn" if plan.form == "dispatched" else "routed_ffn"
    return f"{stored}_ffn" if stored in (PACKED, CODED) else "quantised_ffn"


def _expert_cases(architecture: Architecture, dtype: DTypeLike, backend: Backend, tokens: int) -> Iterator[Case]:
    moe, hidden, activation = architecture.moe, architecture.hidden, architecture.activation
    assert moe is not None
    rng, experts, top_k = np.random.default_rng(0), moe.experts, moe.top_k
    weights = Random((experts, 3, moe.width, hidden), hidden**-0.5, True)
    table = rng.permutation(experts).astype(np.int32)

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
        kernel, reference = beside_reference(function, backend)
        return Case(name, shape, kernel, partial(_block_by_block, reference), (operands, weights, table, groups))

    packs = packing.unsupported(moe.width, hidden, dtype, backend) is None
    packed = dataclasses.replace(weights, packed=True)
    unpack = partial(packing.unpack, width=moe.width, hidden=hidden)

    def serving(shape: str, groups: Groups, wide: Random) -> Iterator[Case]:
        yield (case := on_blocks("expert_ffn", ffn, shape, groups, wide))
        if packs and packing.fuses(backend):
            yield _packed(case, backend)

    def as_served(count: int, stored: str | None = None) -> Case:
        plan = choose_plan(expert_layer(architecture, count), dtype, backend.lacking("tall") if stored else backend)
        return routed_case(architecture, count, plan, backend, stored)

    def gathering(count: int) -> Iterator[Case]:
        if (case := as_served(count)).name == "routed_ffn":
            yield case
            if packs and packing.fuses(backend):
                yield _packed(case, backend)

    yield from gathering(STREAMS)
    yield from gathering(tokens)
    yield from serving(*routed(STREAMS)[:3])
    shape, groups, wide, narrow = routed(tokens)
    inputs: Any = Inputs._make((wide, narrow, narrow))
    yield from serving(shape, groups, wide)
    passes = [
        on_blocks("expert_forward", forward, shape, groups, inputs),
        on_blocks("expert_backward", backward, shape, groups, (inputs, wide, narrow)),
    ]
    yield from passes
    if packs and packing.fuses(backend, under_lora=True):
        yield from (_packed(case, backend, case.name.replace("expert", PACKED)) for case in passes)
    for name in BITS:
        if not unsupported_quantised(moe.width, hidden, dtype, backend):
            yield from (as_served(count, name) for count in (STREAMS, tokens))
        if not expert_train.unsupported_quantised(moe.width, hidden, dtype, backend):
            yield from (_quantised(case.name.replace("expert", "quantised"), case, name) for case in passes)
    coded = expert_slots(architecture, dtype, backend)
    if coded and not any(unsupported_coded(slot, dtype, backend) for slot in coded):
        for count in (STREAMS, tokens):
            plan = choose_plan(expert_layer(architecture, count), dtype, backend.unfused)
            yield routed_case(architecture, count, plan, backend, CODED, coded)
        yield from (_coded(case.name.replace("expert", CODED), case, coded) for case in passes)
    if in_place.applies(architecture, dtype, backend):
        quantised = [] if unsupported_quantised(moe.width, hidden, dtype, backend) else BITS
        kinds = [(stored, ()) for stored in (None, *[PACKED] * packs, *quantised)]
        for stored, own in kinds + [(CODED, [slot]) for slot in coded if not unsupported_coded(slot, dtype, backend)]:
            yield in_place.in_place_case(routed_case(architecture, STREAMS, in_place.PLAN, backend, stored, own))
    factor = Random((experts, _RANK, hidden))
    yield Case("grouped_matmul", f"{shape}, rank {_RANK}", *beside_reference(low_rank, backend), (wide, factor, groups))
    outer = beside_reference(grouped_matmul.outer, backend)
    yield Case("grouped_matmul", f"{shape}, the gradient of {moe.width} x {hidden}", *outer, (narrow, wide, groups))
    copies = Copies._make((table, table[::-1], np.int32(experts // 2)))
    formats = {None: weights} | ({PACKED: packed} if packs else {})
    formats |= {CODED: dataclasses.replace(weights, coded=coded[0])} if coded else {}
    for stored, slots in (formats | {name: dataclasses.replace(weights, bits=b) for name, b in BITS.items()}).items():
        yield Case(
            "miss_copy",
            f"{experts // 2} {stored or 'plain'} experts of {moe.width} x {hidden}",
            partial(miss_copy, backend=backend),
            lambda pool, slots, copies: miss_copy_reference.miss_copy(
                jax.device_put(pool, jax.memory.Space.Device), slots, *copies
            ),
            (dataclasses.replace(slots, on_host=True), slots, copies),
            donated=(1,),
            exact=True,
            link_bytes=0 if stored else experts // 2 * 3 * moe.width * hidden * jnp.dtype(dtype).itemsize,
            stored=stored,
        )
    if packs and packing.has_kernel(backend):
        arguments = packed, table[:2], np.int32(2)
        shape = f"2 experts of {moe.width} x {hidden}"
        yield Case("unpack", shape, *beside_reference(unpack, backend), arguments, exact=True, stored=PACKED)


def _packed(case: Case, backend: Backend, name: str = "packed_ffn") -> Case:
    """`case`, whose second argument is the weights, with those packed. It must give the bits of unpacked ones."""
    operands, weights, *routing = case.arguments
    count, _, *sizes = weights.shape

    def kernel(operands: Any, packed: jax.Array, *rest: Any) -> Any:
        return case.kernel(operands, packing.Packed(packed, *sizes), *rest)

    def reference(operands: Any, packed: jax.Array, *rest: Any) -> Any:
        plain = Backend("xla", backend.platform)
        unpacked = packing.unpack(packed, jnp.arange(count), jnp.int32(count), *sizes, backend=plain)
        return case.kernel(operands, unpacked, *rest)

    arguments = operands, dataclasses.replace(weights, packed=True), *routing
    return Case(name, case.shape, kernel, reference, arguments, exact=True, stored=PACKED)


def _quantised(name: str, case: Case, stored: str) -> Case:
    """`case`, whose second argument is the weights, with those quantised."""
    (operands, weights, *routing), bits = case.arguments, BITS[stored]

    def reading_words(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda operands, words, *rest: function(operands, Quantised(words, weights.shape[2], bits), *rest)

    arguments = operands, dataclasses.replace(weights, bits=bits), *routing
    kernel, reference = reading_words(case.kernel), reading_words(case.reference)
    return Case(name, f"{case.shape}, {stored}", kernel, reference, arguments, stored=stored)


def _coded(name: str, case: Case, slots: Sequence[Slot]) -> Case:
    """`case`, whose second argument is the weights, with those coded as each of `slots` in turn."""
    operands, weights, *routing = case.arguments

    def reading_words(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda operands, words, *rest: [function(operands, each, *rest) for each in map(Coded, words, slots)]

    arguments = operands, [dataclasses.replace(weights, coded=slot) for slot in slots], *routing
    names = "+".join(dict.fromkeys(matrix.encoding.name for slot in slots for matrix in slot))
    kernel, reference = reading_words(case.kernel), reading_words(case.reference)
    return Case(name, f"{case.shape}, coded {names}", kernel, reference, arguments, stored=CODED)


def _block_by_block(reference: Callable[..., Any], operands: Any, weights: Any, table: Any, groups: Groups) -> Any:
    """A reference gathers an expert for every block, which at real sizes fits memory only one block at a time."""

    def one_block(block: Any) -> Any:
        its_operands, expert = jax.tree.map(lambda x: x[None], block)
        return jax.tree.map(
            lambda x: x[0], reference(its_operands, weights, table, groups._replace(block_experts=expert))
        )

    return jax.lax.map(one_block, (operands, groups.block_experts))
