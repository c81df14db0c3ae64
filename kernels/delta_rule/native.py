"""A step of the delta rule on a CPU."""

import jax
import numpy as np
from jax.typing import DTypeLike

from .. import native
from ..paged_attention.sequences import Sequences
from .inputs import EPSILON, Inputs, Sizes


def unsupported(sizes: Sizes, dtype: DTypeLike) -> str | None:
    return native.unsupported(dtype, sizes.key_size, sizes.value_size)


def step(
    inputs: Inputs, cache: jax.Array, layer: jax.Array, sequences: Sequences, sizes: Sizes
) -> tuple[jax.Array, jax.Array]:
    out = jax.ShapeDtypeStruct((len(inputs.channels), sizes.value_heads, sizes.value_size), inputs.channels.dtype)
    attributes = {"key_size": np.int64(sizes.key_size), "epsilon": np.float32(EPSILON)}
    cache, out = native.call("delta_rule", [*inputs, layer, *sequences], [cache], [out], **attributes)
    return out, cache
