"""Unpacking one expert in XLA."""

import jax
import jax.numpy as jnp

from . import layout
from .layout import CAPACITY, QUARTER, RECORD_COLUMNS, RECORD_ROWS, STRIP


def decode(expert: jax.Array, width: int) -> jax.Array:
    """The bits [3, F, H] of a packed expert."""
    hidden, strips = expert.shape[2], width // STRIP
    words, bands = jnp.split(expert, [layout.code_rows(width)], axis=1)
    in_band = hidden // RECORD_COLUMNS
    records = bands[..., : in_band * RECORD_COLUMNS].reshape(3, -1, RECORD_ROWS, in_band, RECORD_COLUMNS)
    records = records.swapaxes(2, 3).reshape(3, -1, RECORD_ROWS, RECORD_COLUMNS)[:, :strips]
    records = records.reshape(3 * strips, RECORD_ROWS, RECORD_COLUMNS)

    codes = layout.split_codes(jnp.unstack(words.reshape(3 * strips, 3, QUARTER, hidden), axis=1))
    bases = jnp.split(records[:, layout.BASES, :STRIP, None], 4, axis=1)
    bits = jnp.concatenate([code + base for code, base in zip(codes, bases, strict=True)], axis=1)

    rows, columns, values = jnp.unstack(records[:, layout.ROWS :].reshape(-1, 3, CAPACITY), axis=1)
    rows = jnp.where(jnp.arange(CAPACITY) < records[:, layout.COUNT, :1], rows, STRIP)
    return bits.at[jnp.arange(3 * strips)[:, None], rows, columns].set(values, mode="drop").reshape(3, width, hidden)
