"""Routing as one GPU kernel. More than a few tokens first choose their experts in another, with a block for each."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ..expert_ffn.groups import Groups
from ..gpu import scalars, threads
from ..gpu.common import Index, Ref, div, rem
from ..gpu.threads import Block, count_if, floats, fold, integers, rank
from ..plans import count_blocks
from ..work import Work
from . import Choices, Routed, Softmax

_FEW_TOKENS = 4
_CHUNK = 64  # Pairs that one thread looks through.


def route(
    choosing: Softmax | Choices, real_tokens: jax.Array, layer: jax.Array, sizes: jax.Array, block_rows: int
) -> Routed:
    if isinstance(choosing, Softmax) and len(choosing.logits) > _FEW_TOKENS:
        choosing = _choose_apart(choosing)
    rule = choosing if isinstance(choosing, Softmax) else None
    tokens, top_k = (len(rule.logits), rule.top_k) if rule else choosing[0].shape
    experts, pairs = sizes.shape[1], tokens * top_k
    blocks, chunk = count_blocks(pairs, experts, block_rows), min(pairs, _CHUNK)
    chunks, rows = -(-pairs // chunk), blocks * block_rows

    def body(block: Block, inputs: Any, all_sizes: Ref, outputs: Any, shared: Any) -> None:
        (given, real_tokens, layer), (expert_ids, gates, groups, real_rows, work) = inputs, outputs
        ids, before, own_blocks, first_blocks, choosing_memory = shared
        real_tokens, layer = real_tokens[0], layer[0]
        if rule:
            _choose(block, rule, given, 0, gates, choosing_memory)
            given = choosing_memory[1]

        def read_pair(pair: jax.Array) -> None:
            token, choice = jnp.minimum(div(pair, top_k), tokens - 1), rem(pair, top_k)
            ids[pair] = expert = jnp.where(pair < real_tokens * top_k, given[token, choice], experts)
            pl.when(pair < pairs)(lambda: expert_ids.__setitem__((token, choice), expert))

        def clear_row(own: jax.Array, row: jax.Array) -> None:
            groups.row_tokens[own, row], real_rows[own, row] = jnp.int32(tokens), jnp.int32(rows)

        def count_in_chunk(part: jax.Array, expert: jax.Array) -> None:
            before[part, expert] = count_if(chunk, lambda pair: ids[part * chunk + pair] == expert)

        def add_up_chunks(expert: jax.Array) -> None:
            def add(part: jax.Array, size: jax.Array) -> jax.Array:
                own, before[part, expert] = before[part, expert], size
                return size + own

            groups.sizes[expert] = all_sizes[layer, expert] = size = fold(chunks, add, jnp.int32(0))
            own_blocks[expert] = div(size + block_rows - 1, block_rows)

        def find_first_block(expert: jax.Array) -> None:
            first = fold(
                experts, lambda other, sum: sum + jnp.where(other < expert, own_blocks[other], 0), jnp.int32(0)
            )
            first_blocks[expert] = first
            pl.when(expert == experts)(lambda: work.size.__setitem__(0, first))

        def list_block(own: jax.Array) -> None:
            groups.block_experts[own] = expert = count_if(experts, lambda other: first_blocks[other + 1] <= own)
            work.blocks[own], work.slots[own] = own, layer * experts + jnp.minimum(expert, experts - 1)

        def place_pair(token: jax.Array, choice: jax.Array) -> None:
            pair = token * top_k + choice
            part, expert = div(pair, chunk), ids[pair]
            earlier = count_if(chunk, lambda at: (ids[part * chunk + at] == expert) & (at < rem(pair, chunk)))
            row = first_blocks[expert] * block_rows + before[part, jnp.minimum(expert, experts - 1)] + earlier
            groups.pair_rows[token, choice] = jnp.where(expert < experts, row, rows)

            @pl.when(expert < experts)
            def _() -> None:
                place = div(row, block_rows), rem(row, block_rows)
                groups.row_tokens[place], real_rows[place] = token, row

        block.each(chunks * chunk, read_pair)
        block.each_pair(blocks, block_rows, clear_row)
        block.each_pair(chunks, experts, count_in_chunk)
        block.each(experts, add_up_chunks)
        block.each(experts + 1, find_first_block)
        block.each(blocks, list_block)
        block.each_pair(tokens, top_k, place_pair)

    by_pair, by_row, by_block = integers(tokens, top_k), integers(blocks, block_rows), integers(blocks)
    groups, work = Groups(integers(experts), by_block, by_row, by_pair), Work(by_block, by_block, integers(1))
    memory = integers(chunks * chunk), integers(chunks, experts), integers(experts), integers(experts + 1)
    sizes, (expert_ids, gates, groups, real_rows, work) = threads.run(
        body,
        "route",
        ((rule.logits, rule.scales) if rule else choosing[0], real_tokens, layer),
        updated=sizes,
        outputs=(by_pair, floats(tokens, top_k) if rule else None, groups, by_row, work),
        shared=(*memory, (integers(tokens, experts), by_pair) if rule else ()),
    )
    choices = Choices(expert_ids, gates if rule else choosing[1])  # pyright: ignore[reportArgumentType]
    return Routed(choices, groups, real_rows, work._replace(size=work.size[0]), sizes)


def _choose_apart(rule: Softmax) -> Choices:
    (tokens, experts), top_k = rule.logits.shape, rule.top_k

    def body(block: Block, inputs: Any, _: Any, out: Choices, shared: Any) -> None:
        _choose(block, rule, inputs, block.index, out.gates, shared)
        block.each(top_k, lambda choice: out.expert_ids.__setitem__((block.index, choice), shared[1][0, choice]))

    return threads.run(
        body,
        "choose",
        (rule.logits, rule.scales),
        outputs=Choices(integers(tokens, top_k), floats(tokens, top_k)),
        shared=(integers(1, experts), integers(1, top_k)),
        blocks=tokens,
        threads=threads.WARPGROUP,
    )[1]


def _choose(block: Block, rule: Softmax, inputs: Any, first: Index, gates: Ref, shared: Any) -> None:
    """Sets `best` [n, K] and the `gates` of n tokens from `first` on."""
    (logits, scales), (keys, best) = inputs, shared
    (tokens, experts), top_k = keys.shape, rule.top_k

    def read_key(token: jax.Array, expert: jax.Array) -> None:
        """Integers in descending order of the logits. Even a NaN has its place, so every choice is made."""
        bits = scalars.bits_as(logits[first + token, expert], jnp.int32)
        keys[token, expert] = jnp.where(bits < 0, bits & 0x7FFFFFFF, -1 - bits)

    def take_if_good(token: jax.Array, expert: jax.Array) -> None:
        place = rank(expert, experts, lambda other: keys[token, other])
        pl.when(place < top_k)(lambda: best.__setitem__((token, place), expert))

    def set_gate(token: jax.Array, choice: jax.Array) -> None:
        top, own = logits[first + token, best[token, 0]], best[token, choice]

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return total + jnp.exp(logits[first + token, best[token, index] if rule.renormalise else index] - top)

        total = fold(top_k if rule.renormalise else experts, add, jnp.float32(0))
        gate = jnp.exp(logits[first + token, own] - top) / total
        gates[first + token, choice] = gate if scales is None else gate * scales[own].astype(jnp.float32)

    block.each_pair(tokens, experts, read_key)
    block.each_pair(tokens, experts, take_if_good)
    block.each_pair(tokens, top_k, set_gate)
