"""The shapes of the tiles in which `matmul.py` sums a product, and how many are in flight."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..chips import Chip
from ..formats import Weights
from ..formats.coded import Coded
from ..formats.packed.layout import STRIP, Packed
from ..formats.quantised import Quantised
from ..products import Term, sums_inputs
from .coded import CodedTile
from .common import WGMMA_ROWS, count_stages, for_wgmma
from .packed import PackedTile
from .pipeline import TEAM
from .weights import WeightTile

MULTIPLE = 16  # Of every matrix dimension: the depth of one matrix instruction, and the narrowest swizzle.

TALL_ROWS, TALL_COLUMNS = TEAM * WGMMA_ROWS, 256  # Of the tile that a `Team` sums, from plain weights.

_SMALL_TILE = 32 * 1024  # With no more weights than this, halving a tile costs more in start-up than another SM gains.


class Tiling(NamedTuple):
    columns: int  # Of each product.
    depth: int  # Of one step.
    swizzle_columns: int
    stages: int
    turned: bool  # Whether a tile of weights is [columns, depth].
    weights: list[WeightTile | CodedTile | PackedTile]  # Of each term.


def tile_rows(chip: Chip, block_rows: int, columns: int) -> int:
    """A short block may fill only the top of its tile. What the other rows hold reaches only their own results."""
    # The four warps of `mma.sync` can lie side by side on a short block, if each gets eight columns.
    return max(block_rows, WGMMA_ROWS) if chip.hopper or columns % 32 else block_rows


def choose_tiling(
    chip: Chip, weights: Weights | Packed, terms: Sequence[Term], out: Any, rows: int, transposed: bool
) -> Tiling:
    """The widest tile that leaves work for every SM, and as many stages as let two thread blocks share one."""
    depth, products, coded = terms[0].rows.shape[-1], len(terms[0].matrices), isinstance(weights, Coded)
    blocks, _, columns = out.shape
    turned = not sums_inputs(weights, terms[0], transposed) if coded else transposed
    tile = math.gcd(columns, 128 // products)  # With 128 rows, the accumulator takes 128 registers of each thread.
    if rows * tile * out.dtype.itemsize > chip.tile_bytes(2):
        tile //= 2
    narrowest = 32 if turned and not coded else 64  # Every row of a load stays 128 bytes long, or is a panel's.
    # One thread block dequantises while another on its SM multiplies.
    wanted = chip.cores * (2 if isinstance(weights, Quantised | Coded) else 1)
    while tile > narrowest and blocks * (columns // tile) < wanted and products * tile * depth > _SMALL_TILE:
        tile //= 2
    lines = rows + products * tile
    if chip.hopper:
        step = math.gcd(depth, 128 if lines <= 128 or (depth == 128 and not coded) else 64)
    else:  # Operands pass through registers too.
        step = math.gcd(depth, 64 if rows < 64 else 32)
    if isinstance(weights, Packed):  # Tiles hold whole strips, and enough columns to be worth reading their records.
        tile, step = max(tile, STRIP if turned else 2 * STRIP), max(step, STRIP)
    shape, swizzle_columns = (tile, step) if turned else (step, tile), math.gcd(step, 64, 64 if turned else tile)
    if isinstance(weights, Coded):
        strip = for_wgmma(chip, swizzle_columns) or math.gcd(shape[1], 64)
        parts = [CodedTile(tuple(weights.matrices[i] for i in term.matrices), *shape, strip) for term in terms]
    elif isinstance(weights, Packed):
        parts = [PackedTile(products, *shape, weights.width, weights.hidden, turned)] * len(terms)
    else:
        parts = [WeightTile.of(weights, products, *shape)] * len(terms)
    most = min(depth // step, 8)
    stages = min(count_stages(chip, part.fixed_bytes, 2 * rows * step + part.stage_bytes, most) for part in parts)
    return Tiling(tile, step, swizzle_columns, stages, turned, list(parts))


def team_tiling(chip: Chip, weights: Any, products: int, transposed: bool) -> Tiling:
    columns, step = TALL_COLUMNS // products, 64
    part = WeightTile.of(weights, products, *((columns, step) if transposed else (step, columns)))
    stages = count_stages(chip, 0, 2 * TALL_ROWS * step + part.stage_bytes)
    return Tiling(columns, step, step, stages, transposed, [part])
