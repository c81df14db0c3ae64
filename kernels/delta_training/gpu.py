"""The sweeps on a GPU. Each is one kernel, whose threads keep their columns in registers from end to end."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..delta_rule import columns
from ..delta_rule.columns import COLUMNS, ROW_MULTIPLE, SHARERS, Share
from ..delta_rule.inputs import Sizes
from ..gpu import scalars, threads
from ..gpu.common import Ref, div, rem
from ..gpu.threads import WARPGROUP, Block
from .sweeps import Sweep, Sweeper

_MOST_ROWS = 128  # A thread has registers for its share of a column, and of two tokens' three vectors.


def unsupported(sizes: Sizes, dtype: DTypeLike) -> str | None:
    if any(size % ROW_MULTIPLE or size > _MOST_ROWS for size in (sizes.key_size, sizes.value_size)):
        return f"the recurrence has keys of {sizes.key_size} and values of {sizes.value_size}"
    return None


def _onward(sweep: Sweep) -> Sequence[jax.Array]:
    def take(state: Share, own: Sweep) -> tuple[Share, list[jax.Array]]:
        seen = own.decay * columns.product(own.probe, state)
        state = columns.add([own.decay * x for x in state], own.key, own.value - own.feedback * seen)
        return state, [seen, columns.product(own.query, state)]

    return _run(take, sweep, backwards=False)


def _back(sweep: Sweep, d_out: jax.Array) -> Sequence[jax.Array]:
    def take(state: Share, own: Sweep, d_out: jax.Array) -> tuple[Share, list[jax.Array]]:
        state = columns.add(state, own.query, d_out)
        seen = columns.product(own.probe, state)
        return [own.decay * x for x in columns.add(state, own.key, own.value - own.feedback * seen)], [seen]

    return _run(take, sweep, d_out, backwards=True)


def _run(
    take: Callable[..., tuple[Share, list[jax.Array]]], sweep: Sweep, *d_out: jax.Array, backwards: bool
) -> Sequence[jax.Array]:
    """`take` gets a thread's share of the state and of one token."""
    (tokens, heads, width), rows = sweep.result.shape, sweep.key.shape[2]

    def body(block: Block, given: Any, _: Any, outputs: list[Ref], __: Any) -> None:
        (refs, d_out), thread = given, scalars.thread_number()
        place = block.index * COLUMNS + div(thread, SHARERS)
        head, column = div(place, width), rem(place, width)

        def token_at(turn: Any) -> jax.Array:
            return jnp.int32(tokens - 1 - turn if backwards else turn)

        def read(token: jax.Array) -> tuple[Any, ...]:
            def row(ref: Ref) -> tuple[jax.Array, jax.Array]:
                return token, div(head, heads // ref.shape[1])

            key, query = (columns.read(ref.at[row(ref)], 0, rows, thread) for ref in (refs.key, refs.query))
            probe = key if sweep.probe is sweep.key else columns.read(refs.probe.at[row(refs.probe)], 0, rows, thread)
            value, *slope = (ref[(*row(ref), column)] for ref in (refs.value, *d_out))
            return Sweep(probe, key, query, value, refs.decay[token, head], refs.feedback[token, head]), *slope

        def take_turn(turn: jax.Array, carry: tuple[Share, Any]) -> tuple[Share, Any]:
            """The next token's loads are in flight meanwhile."""
            following = read(token_at(jnp.minimum(turn + 1, tokens - 1)))
            state, results = take(carry[0], *carry[1])

            @pl.when(rem(thread, SHARERS) == 0)
            def _() -> None:
                for output, result in zip(outputs, results, strict=True):
                    output[token_at(turn), head, column] = result

            return state, following

        lax.fori_loop(0, tokens, take_turn, ([jnp.float32(0)] * (rows // SHARERS), read(token_at(0))))

    name, outputs = ("sweep_back", [sweep.result]) if backwards else ("sweep_onward", [sweep.result] * 2)
    blocks = heads * width // COLUMNS
    return threads.run(body, name, (sweep, d_out), outputs=outputs, blocks=blocks, threads=WARPGROUP)[1]


recur = Sweeper(_onward, _back).recur
