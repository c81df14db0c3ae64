"""A step of the delta rule on a GPU: one kernel makes the heads, and another takes them a token after another.

A state's columns do not depend on each other. Eight lanes share one, and keep it in registers from a sequence's first
token to its last. So a step reads a state once, writes only those that are kept, and never waits for the host.
A block holds the states in the order of those threads, and then the last tokens' channels.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..gpu import scalars, threads
from ..gpu.common import Ref, div, rem
from ..gpu.threads import WARPGROUP, Block, floats
from ..paged_attention.sequences import Sequences
from . import columns
from .columns import COLUMNS, ROW_MULTIPLE, SHARERS, Share
from .inputs import EPSILON, Inputs, Sizes

_LARGEST_KEY = 256  # A thread has registers for an eighth of a column, and of two tokens' queries and keys.


class _Token(NamedTuple):
    """A thread's share."""

    q: Share
    k: Share
    v: jax.Array
    log_decay: jax.Array
    strength: jax.Array


def unsupported(sizes: Sizes, dtype: DTypeLike) -> str | None:
    """Each channel of the convolution needs a thread to keep its last values."""
    keys, values = sizes.key_size, sizes.value_size
    has_threads = sizes.channels <= sizes.sections[2] * SHARERS
    if keys % ROW_MULTIPLE or keys > _LARGEST_KEY or values % COLUMNS or not has_threads:
        return f"the recurrence has keys of {keys} and values of {values}"
    return None


def step(
    inputs: Inputs, cache: jax.Array, layer: jax.Array, sequences: Sequences, sizes: Sizes
) -> tuple[jax.Array, jax.Array]:
    heads, out = _make_heads(inputs, cache, layer, sequences, sizes)
    per_sequence = sizes.sections[2] // COLUMNS

    def body(block: Block, given: Any, updated: Any, *_: Any) -> None:
        (heads, inputs, layer, sequences), (cache, out) = given, updated
        sequence, strip = _Sequence(sequences, div(block.index, per_sequence)), rem(block.index, per_sequence)
        blocks, thread = _Blocks(cache, layer[0], sizes), scalars.thread_number()

        @pl.when(sequence.end > sequence.first)
        def _() -> None:
            _recur(heads, inputs, out, blocks, sequence, strip, thread)
            channel = strip * WARPGROUP + thread
            pl.when(channel < sizes.channels)(lambda: _keep_past(inputs.channels, blocks, sequence, channel))

    given, count = (heads, inputs._replace(weights=None), layer, sequences), len(sequences.kv_lengths) * per_sequence
    (cache, out), _ = threads.run(body, "delta_rule", given, updated=(cache, out), blocks=count, threads=WARPGROUP)
    return out.reshape(len(out), sizes.value_heads, -1), cache


class _Blocks(NamedTuple):
    cache: Ref
    layer: jax.Array
    sizes: Sizes

    def place(self, block: jax.Array, index: jax.Array) -> tuple[Any, ...]:
        return self.layer, block, 0, div(index, self.sizes.value_size), rem(index, self.sizes.value_size)

    def past_index(self, row: Any, channel: jax.Array) -> jax.Array:
        return math.prod(self.sizes.state_shape) + row * self.sizes.channels + channel


class _Sequence:
    """`first` and `end` are of its tokens in the step."""

    def __init__(self, sequences: Any, number: jax.Array) -> None:
        self._table, self._number = sequences.page_table, number
        self.first, self.end = sequences.query_starts[number], sequences.query_starts[number + 1]
        self._origin = self.end - sequences.kv_lengths[number]  # Where position 0 would be among those tokens.

    def opened(self, blocks: _Blocks, indices: list[jax.Array]) -> list[jax.Array]:
        """Values of the block that it goes on from."""

        def read() -> list[jax.Array]:
            source = self._table[self._number, 0]
            return [blocks.cache[blocks.place(source, index)] for index in indices]

        return lax.cond(self.first > self._origin, read, lambda: [jnp.float32(0)] * len(indices))

    def keep(self, blocks: _Blocks, indices: list[jax.Array], advance: Callable[..., list[jax.Array]]) -> None:
        """Writes those values of each block that is kept. `advance(values, first, end)` takes them over some tokens."""

        def run(carry: Any) -> Any:
            pair, first, values = carry
            end, target = self._origin + self._table[self._number, pair], self._table[self._number, pair + 1]
            for index, value in zip(indices, values := advance(values, first, end), strict=True):
                blocks.cache[blocks.place(target, index)] = value
            return pair + 2, end, values

        lax.while_loop(lambda carry: carry[1] < self.end, run, (jnp.int32(1), self.first, self.opened(blocks, indices)))


def _make_heads(
    inputs: Inputs, cache: jax.Array, layer: jax.Array, sequences: Sequences, sizes: Sizes
) -> tuple[jax.Array, jax.Array]:
    """The queries, keys and values [T, C], and outputs [T, value heads * size] of which only padding's are written.

    A block of threads has one token's key head, with its value heads.
    """
    size, tokens, count = sizes.key_size, len(inputs.channels), len(sequences.kv_lengths)
    values, keys = sizes.sections[2] // sizes.key_heads, sizes.sections[0]

    def body(block: Block, given: Any, _: Any, outputs: Any, shared: Any) -> None:
        (inputs, cache, layer, sequences), (heads, out), (convolved, scales) = given, outputs, shared
        token, head = div(block.index, sizes.key_heads), rem(block.index, sizes.key_heads)
        owner = block.total(count, lambda other: (sequences.query_starts[other + 1] <= token).astype(jnp.int32))

        def channel_at(place: jax.Array) -> jax.Array:
            of_keys = div(place, size) * keys + head * size + rem(place, size)
            return jnp.where(place < 2 * size, of_keys, 2 * (keys - size) + head * values + place)

        def convolve(place: jax.Array) -> None:
            sequence, blocks, channel = _Sequence(sequences, owner), _Blocks(cache, layer[0], sizes), channel_at(place)

            def earlier(by: int) -> jax.Array:
                row = token - by - sequence.first + sizes.taps - 1
                return lax.cond(
                    token - by >= sequence.first,
                    lambda: inputs.channels[token - by, channel].astype(jnp.float32),
                    lambda: sequence.opened(blocks, [blocks.past_index(row, channel)])[0],
                )

            total = sum(earlier(sizes.taps - 1 - tap) * inputs.weights[tap, channel] for tap in range(sizes.taps))
            convolved[place] = total / (1 + jnp.exp(-total))

        def set_scale(part: jax.Array, squares: jax.Array) -> None:
            scales[part] = lax.rsqrt(squares + EPSILON) * jnp.where(part == 0, size**-0.5, 1.0)

        def write(place: jax.Array) -> None:
            scale = jnp.where(place < 2 * size, scales[jnp.minimum(div(place, size), 1)], 1.0)
            heads[token, channel_at(place)] = convolved[place] * scale

        @pl.when(owner < count)
        def _() -> None:
            block.each(2 * size + values, convolve)
            block.each_sum(2, size, lambda part, place: jnp.square(convolved[part * size + place]), set_scale)
            block.each(2 * size + values, write)

        @pl.when(owner == count)
        def _() -> None:
            block.each(values, lambda place: out.__setitem__((token, head * values + place), out.dtype.type(0)))

    out = jax.ShapeDtypeStruct((tokens, sizes.sections[2]), inputs.channels.dtype)
    return threads.run(
        body,
        "delta_heads",
        (inputs._replace(log_decay=None, strength=None), cache, layer, sequences),
        outputs=(floats(tokens, sizes.channels), out),
        shared=(floats(2 * size + values), floats(2)),
        blocks=tokens * sizes.key_heads,
        threads=WARPGROUP,
    )[1]


def _recur(
    heads: Ref, inputs: Any, out: Ref, blocks: _Blocks, sequence: _Sequence, strip: jax.Array, thread: jax.Array
) -> None:
    """`strip` counts the sequence's blocks of threads."""
    sizes, share = blocks.sizes, rem(thread, SHARERS)
    column, head = strip * COLUMNS + div(thread, SHARERS), div(strip, sizes.value_size // COLUMNS)
    first_key = div(head, sizes.value_heads // sizes.key_heads) * sizes.key_size
    keys, rows = sizes.sections[0], sizes.key_size // SHARERS

    def read(token: jax.Array) -> _Token:
        q, k = (columns.read(heads.at[token], first_key + at, sizes.key_size, thread) for at in (0, keys))
        gates = inputs.log_decay[token, head], inputs.strength[token, head]
        return _Token(q, k, heads[token, 2 * keys + column], *gates)

    def take(token: jax.Array, carry: tuple[list[jax.Array], _Token]) -> tuple[list[jax.Array], _Token]:
        """The next token's loads are in flight meanwhile."""
        (state, own), following = carry, read(jnp.minimum(token + 1, sequence.end - 1))
        decay = jnp.exp(own.log_decay)
        written = own.strength * (own.v - decay * columns.product(own.k, state))
        state = columns.add([decay * value for value in state], own.k, written)
        result = columns.product(own.q, state).astype(out.dtype)
        pl.when(share == 0)(lambda: out.__setitem__((token, column), result))
        return state, following

    def advance(state: list[jax.Array], first: jax.Array, end: jax.Array) -> list[jax.Array]:
        return lax.fori_loop(first, end, take, (state, read(first)))[0]

    sequence.keep(blocks, [(strip * rows + row) * WARPGROUP + thread for row in range(rows)], advance)


def _keep_past(channels: Ref, blocks: _Blocks, sequence: _Sequence, channel: jax.Array) -> None:
    depth = blocks.sizes.taps - 1

    def take(token: jax.Array, past: list[jax.Array]) -> list[jax.Array]:
        return [*past[1:], channels[token, channel].astype(jnp.float32)]

    def advance(past: list[jax.Array], first: jax.Array, end: jax.Array) -> list[jax.Array]:
        return lax.fori_loop(jnp.maximum(first, end - depth), end, take, past)

    if depth:
        sequence.keep(blocks, [blocks.past_index(row, channel) for row in range(depth)], advance)
