"""Dequantising in XLA."""

import jax
import jax.numpy as jnp
from jax import lax

from . import layout


def dequantise(words: jax.Array, width: int, bits: int) -> jax.Array:
    """bfloat16 [..., F, H], from the words [..., rows, H] of matrices."""
    *batch, _, hidden = words.shape
    groups, end = layout.count_groups(width), layout.code_rows(width, bits)
    fields = layout.split_codes(words[..., :end, :].reshape(*batch, groups, -1, hidden), bits)
    scale, twice_zero = layout.split_group_word(words[..., end : end + groups, None, :].astype(jnp.uint32), bits)
    scale, zero = lax.bitcast_convert_type(scale << 16, jnp.float32), jnp.asarray(twice_zero, jnp.float32) / 2
    values = (jnp.concatenate(fields, -2).astype(jnp.float32) - zero) * scale
    return values.astype(jnp.bfloat16).reshape(*batch, -1, hidden)[..., :width, :]
