"""Gathers tokens into a TPU's VMEM, with one copy for each real row of a block.

A register of bfloat16 holds two rows in each 32-bit word, so a copy cannot move a single row. XLA therefore first
pairs each token's value j with its value H / 2 + j, which makes a token a run of whole words.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from .common import LANES, Ref

HIDDEN_MULTIPLE = 2 * LANES


class Picks(NamedTuple):
    """Which tokens the blocks hold."""

    tokens: Any  # [B * M]
    counts: Any  # [B] real rows, which come first in a block.


def to_words(x: jax.Array) -> jax.Array:
    """bfloat16 [T, H] to uint32 [T, 1, H / 2]."""
    low, high = jnp.split(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32), 2, axis=1)
    return (low | high << 16)[:, None]


def heights(block_rows: int) -> list[int]:
    """A block is computed on the first of these that holds its real rows. Each adds to the kernel's compile time."""
    choices = (32, 64, 128, 160, 192) if block_rows <= 256 else range(LANES, block_rows, LANES)
    return [*(height for height in choices if height < block_rows), block_rows]


class RowStream(NamedTuple):
    """The rows of the items before `end`, which pass through two buffers."""

    words: Ref  # [T, 1, H / 2] in HBM.
    buffers: Ref  # [2, M, H / 2]
    semaphores: Ref
    picks: Picks
    blocks: Ref  # Of each item.
    end: jax.Array

    def real_rows(self, item: jax.Array) -> jax.Array:
        return self.picks.counts[self.blocks[item]]

    def prefetch(self, item: jax.Array, buffer: Any) -> None:
        rows = self.buffers.shape[1]

        @pl.when(item < self.end)
        def _start() -> None:
            first = self.blocks[item] * rows

            @pl.loop(0, self.real_rows(item))
            def _row(row: jax.Array) -> None:
                source = self.words.at[self.picks.tokens[first + row]]
                pltpu.make_async_copy(
                    source, self.buffers.at[buffer, pl.ds(row, 1)], self.semaphores.at[buffer]
                ).start()

    def await_read(self, item: jax.Array, buffer: Any) -> None:
        """A semaphore counts bytes, so one wait serves all the rows."""
        arrived = self.words.at[pl.ds(0, self.real_rows(item))]
        pltpu.make_async_copy(arrived, arrived, self.semaphores.at[buffer]).wait()

    def rows(self, buffer: Any, height: int) -> jax.Array:
        """bfloat16 [height, H]. What the padding rows hold reaches only their own results."""
        words = self.buffers[buffer, :height]
        halves = words << 16, words & jnp.uint32(0xFFFF0000)
        return jnp.concatenate([lax.bitcast_convert_type(x, jnp.float32).astype(jnp.bfloat16) for x in halves], 1)
