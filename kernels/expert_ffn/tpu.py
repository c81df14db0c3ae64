"""The expert FFN as one TPU kernel: gate, up, activation and down, with nothing in HBM between them."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..numerics import Activation, activate, from_storage
from ..packing.layout import STRIP, Packed
from ..tpu_blocks import Blocks, Counts, choose_tile, map_blocks, unsupported_blocks
from ..tpu_common import SUBLANES, Ref, matmul
from ..tpu_packed import MOST_STRIPS
from .work import Work

_COUNTS = Counts(hidden=2, width=0, matrices=3)
_MAX_BLOCK_ROWS = 512  # About where the arithmetic on a v6e takes as long as reading the weights.
_SPARE_ROWS = 4096  # Padding, over all experts, that costs little to dispatch beside reading their weights.


def block_rows(tokens: int, top_k: int, experts: int) -> int:
    """Enough for an expert to need one block, as long as the padding is cheap; otherwise its mean share."""
    mean_rows = pl.cdiv(tokens * top_k, experts)
    one_block = tokens if tokens <= 128 else min(tokens, 2 * mean_rows)
    rows = max(mean_rows, min(one_block, _SPARE_ROWS // experts), SUBLANES)
    return min(pl.next_power_of_2(rows), _MAX_BLOCK_ROWS)


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return unsupported_blocks(_COUNTS, width, hidden, dtype)


def unsupported_packed(width: int, hidden: int) -> str | None:
    """Packed weights must come in the tiles of unpacked ones, which fix the order of the sums and so the bits."""
    for power in range(SUBLANES.bit_length() - 1, _MAX_BLOCK_ROWS.bit_length()):
        tile = choose_tile(_COUNTS, 2**power, width, hidden, jnp.bfloat16)
        if tile is None or tile.width % STRIP or tile.width > MOST_STRIPS * STRIP:
            return f"the TPU's tiles of a matrix of {width} x {hidden} are not up to {MOST_STRIPS} whole packed strips"
    return None


def expert_ffn(
    rows: jax.Array, weights: jax.Array | Packed, work: Work, out: jax.Array, *, activation: Activation
) -> jax.Array:
    def compute(tiles: Blocks, expert: Ref) -> Blocks:
        (x,) = tiles.hidden
        gate = activate(matmul(x, from_storage(expert[0]), "nt"), activation)
        inner = gate * matmul(x, from_storage(expert[1]), "nt")
        return Blocks([matmul(inner.astype(x.dtype), from_storage(expert[2]))])

    return map_blocks(compute, Blocks([rows]), weights, work, Blocks([out]), "pagedmoe_expert_ffn").hidden[0]
