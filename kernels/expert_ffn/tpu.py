"""The expert FFN as one TPU kernel: gate, up, activation and down, with nothing in HBM between them."""

import jax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..numerics import Activation, activate
from ..tpu_blocks import Blocks, Counts, map_blocks, unsupported_blocks
from ..tpu_common import SUBLANES, Ref, matmul
from .work import Work

_MAX_BLOCK_ROWS = 512  # About where the arithmetic on a v6e takes as long as reading the weights.
_SPARE_ROWS = 4096  # Padding, over all experts, that costs little to dispatch beside reading their weights.


def block_rows(tokens: int, top_k: int, experts: int) -> int:
    """Enough for an expert to need one block, as long as the padding is cheap; otherwise its mean share."""
    mean_rows = pl.cdiv(tokens * top_k, experts)
    one_block = tokens if tokens <= 128 else min(tokens, 2 * mean_rows)
    rows = max(mean_rows, min(one_block, _SPARE_ROWS // experts), SUBLANES)
    return min(pl.next_power_of_2(rows), _MAX_BLOCK_ROWS)


def unsupported(width: int, hidden: int, dtype: DTypeLike) -> str | None:
    return unsupported_blocks(Counts(hidden=2, width=0, matrices=3), width, hidden, dtype)


def expert_ffn(rows: jax.Array, weights: jax.Array, work: Work, out: jax.Array, *, activation: Activation) -> jax.Array:
    def compute(tiles: Blocks, expert: Ref) -> Blocks:
        (x,) = tiles.hidden
        inner = activate(matmul(x, expert[0], "nt"), activation) * matmul(x, expert[1], "nt")
        return Blocks([matmul(inner.astype(x.dtype), expert[2])])

    return map_blocks(compute, Blocks([rows]), weights, work, Blocks([out]), "pagedmoe_expert_ffn").hidden[0]
