"""Routing as one GPU kernel, which sorts the (token, choice) pairs by counting.

More than a few tokens first choose their experts in another kernel, with a block of threads for each. More pairs than
one *chunk* are first counted in a third, so that a block can place its own chunk without reading the others.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ..expert_ffn.groups import Groups
from ..gpu import scalars, threads
from ..gpu.common import Index, Ref, div, rem, round_up
from ..gpu.threads import Block, count_if, floats, fold, integers, rank
from ..plans import count_blocks
from ..work import Work
from . import Choices, Routed, Softmax

_FEW_TOKENS = 4
_CHUNK = 512  # The pairs that a block of threads places, one for each.
_RUN = 64  # The pairs that one thread looks through.


def route(
    choosing: Softmax | Choices, real_tokens: jax.Array, layer: jax.Array, sizes: jax.Array, block_rows: int
) -> Routed:
    if isinstance(choosing, Softmax) and len(choosing.logits) > min(_FEW_TOKENS, _CHUNK // choosing.top_k):
        choosing = _choose_apart(choosing)
    rule = choosing if isinstance(choosing, Softmax) else None
    tokens, top_k = (len(rule.logits), rule.top_k) if rule else choosing[0].shape
    experts, pairs = sizes.shape[1], tokens * top_k
    blocks, run = count_blocks(pairs, experts, block_rows), min(pairs, _RUN)
    chunk = min(round_up(pairs, run), _CHUNK)
    chunks, rows = -(-pairs // chunk), blocks * block_rows
    share = -(-blocks // chunks)  # The blocks of rows that a block of threads lists and pads.

    def body(block: Block, inputs: Any, all_sizes: Ref, outputs: Any, shared: Any) -> None:
        (given, real_tokens, layer, counts), (expert_ids, gates, groups, real_rows, work) = inputs, outputs
        ids, before, own_sizes, own_blocks, first_blocks, owners, choosing_memory = shared
        first_pair, first_listed, layer = block.index * chunk, block.index * share, layer[0]
        zero = jnp.int32(0)
        if rule:
            _choose(block, rule, given, 0, gates, choosing_memory)
            given = choosing_memory[1]

        def add_up(expert: jax.Array) -> None:
            def add_run(part: jax.Array, total: jax.Array) -> jax.Array:
                own, before[part, expert] = before[part, expert], total
                return total + own

            def add_chunk(part: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                own = counts[part, expert]
                return sums[0] + jnp.where(part < block.index, own, 0), sums[1] + own

            earlier, size = (zero, None) if counts is None else fold(chunks, add_chunk, (zero, zero))
            so_far = fold(chunk // run, add_run, earlier)
            own_sizes[expert] = size = so_far if size is None else size
            own_blocks[expert] = div(size + block_rows - 1, block_rows)

            @pl.when(block.index == 0)
            def _() -> None:
                groups.sizes[expert] = all_sizes[layer, expert] = size

        def find_first_block(expert: jax.Array) -> None:
            first = fold(experts, lambda other, total: total + jnp.where(other < expert, own_blocks[other], 0), zero)
            first_blocks[expert] = first
            pl.when((expert == experts) & (block.index == 0))(lambda: work.size.__setitem__(0, first))

        def list_block(index: jax.Array) -> None:
            own = first_listed + index
            owners[index] = expert = count_if(experts, lambda other: first_blocks[other + 1] <= own)

            @pl.when(own < blocks)
            def _() -> None:
                groups.block_experts[own], work.blocks[own] = expert, own
                work.slots[own] = layer * experts + jnp.minimum(expert, experts - 1)

        def pad_row(index: jax.Array, row: jax.Array) -> None:
            own, expert = first_listed + index, jnp.minimum(owners[index], experts - 1)

            @pl.when((own < blocks) & ((own - first_blocks[expert]) * block_rows + row >= own_sizes[expert]))
            def _() -> None:
                groups.row_tokens[own, row], real_rows[own, row] = jnp.int32(tokens), jnp.int32(rows)

        def place_pair(index: jax.Array) -> None:
            token, choice, expert = div(first_pair + index, top_k), rem(first_pair + index, top_k), ids[index]
            part = div(index, run)
            earlier = count_if(run, lambda at: (ids[part * run + at] == expert) & (at < rem(index, run)))
            row = first_blocks[expert] * block_rows + before[part, jnp.minimum(expert, experts - 1)] + earlier

            @pl.when(token < tokens)
            def _() -> None:
                expert_ids[token, choice] = expert
                groups.pair_rows[token, choice] = jnp.where(expert < experts, row, rows)

            @pl.when(expert < experts)
            def _() -> None:
                place = div(row, block_rows), rem(row, block_rows)
                groups.row_tokens[place], real_rows[place] = token, row

        _count_runs(block, given, real_tokens, ids, before)
        block.each(experts, add_up)
        block.each(experts + 1, find_first_block)
        block.each(share, list_block)
        block.each_pair(share, block_rows, pad_row)
        block.each(chunk, place_pair)

    by_pair, by_row, by_block = integers(tokens, top_k), integers(blocks, block_rows), integers(blocks)
    groups, work = Groups(integers(experts), by_block, by_row, by_pair), Work(by_block, by_block, integers(1))
    by_expert = integers(experts)
    memory = integers(chunk), integers(chunk // run, experts), by_expert, by_expert, integers(experts + 1)
    counts = _count_apart(choosing[0], real_tokens, experts, chunks) if chunks > 1 else None
    sizes, (expert_ids, gates, groups, real_rows, work) = threads.run(
        body,
        "route",
        ((rule.logits, rule.scales) if rule else choosing[0], real_tokens, layer, counts),
        updated=sizes,
        outputs=(by_pair, floats(tokens, top_k) if rule else None, groups, by_row, work),
        shared=(*memory, integers(share), (integers(tokens, experts), by_pair) if rule else ()),
        blocks=chunks,
    )
    choices = Choices(expert_ids, gates if rule else choosing[1])  # pyright: ignore[reportArgumentType]
    return Routed(choices, groups, real_rows, work._replace(size=work.size[0]), sizes)


def _count_runs(block: Block, given: Ref, real_tokens: Ref, ids: Ref, counts: Ref) -> None:
    """Sets `ids` to the experts of this block's pairs, or to E for padding, and `counts` [runs, E] to those of each."""
    (tokens, top_k), (chunk,), (runs, experts) = given.shape, ids.shape, counts.shape

    def read_pair(index: jax.Array) -> None:
        pair = block.index * chunk + index
        expert = given[jnp.minimum(div(pair, top_k), tokens - 1), rem(pair, top_k)]
        ids[index] = jnp.where(pair < real_tokens[0] * top_k, expert, experts)

    def count(part: jax.Array, expert: jax.Array) -> None:
        counts[part, expert] = count_if(chunk // runs, lambda at: ids[part * (chunk // runs) + at] == expert)

    block.each(chunk, read_pair)
    block.each_pair(runs, experts, count)


def _count_apart(expert_ids: jax.Array, real_tokens: jax.Array, experts: int, chunks: int) -> jax.Array:
    """[chunks, E], the pairs that each chunk has of each expert."""
    runs = _CHUNK // _RUN

    def body(block: Block, inputs: Any, _: Any, counts: Ref, shared: Any) -> None:
        def add_up(expert: jax.Array) -> None:
            counts[block.index, expert] = fold(runs, lambda part, total: total + shared[1][part, expert], jnp.int32(0))

        _count_runs(block, *inputs, *shared)
        block.each(experts, add_up)

    given, memory = (expert_ids, real_tokens), (integers(_CHUNK), integers(runs, experts))
    return threads.run(body, "count_choices", given, outputs=integers(chunks, experts), shared=memory, blocks=chunks)[1]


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
