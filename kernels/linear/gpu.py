"""The product with a coded dense matrix on a GPU."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..chips import H100, Chip
from ..formats.coded import CodedMatrix
from ..formats.coded.tiles import unsupported_spans
from ..gpu.common import unsupported_dtype
from ..gpu.compat import LEAST_FLOAT_ROWS
from ..gpu.matmul import block_matmul
from ..products import BlockMatmul
from ..work import Work
from . import launches
from .launches import Blocking
from .matrix import Dense

_MOST_ROWS = 128
_LEAST_PART = 256  # A shorter sum would spend its time filling the pipeline.


def unsupported(matrix: CodedMatrix, dtype: DTypeLike) -> str | None:
    return unsupported_spans(matrix) or unsupported_dtype(dtype)


def product(x: jax.Array, matrix: Dense, chip: Chip = H100) -> jax.Array:
    return launches.product(_without_lists(chip), x, matrix, _blocking(len(x), matrix, chip))


def product_back(d_out: jax.Array, matrix: Dense, chip: Chip = H100) -> jax.Array:
    return launches.product_back(_without_lists(chip), d_out, matrix, _blocking(len(d_out), matrix, chip))


def _without_lists(chip: Chip) -> BlockMatmul:
    """The blocks are in order, and all have the layer's slot."""

    def matmul(name: str, terms: Any, weights: Any, work: Work, outs: Any, **options: Any) -> list[jax.Array]:
        return block_matmul(name, terms, weights, Work(None, work.slots[:1], work.size), outs, chip=chip, **options)

    return matmul


def _blocking(tokens: int, matrix: Dense, chip: Chip) -> Blocking:
    """A few tokens give most matrices fewer panels than there are SMs, so their sums are cut as well."""
    kind, rows, parts = matrix.coded[0], min(max(pl.next_power_of_2(tokens), LEAST_FLOAT_ROWS), _MOST_ROWS), 1
    while rows < _MOST_ROWS and parts * kind.panel_count <= chip.cores and kind.inputs % (2 * parts * _LEAST_PART) == 0:
        parts *= 2
    return Blocking(rows, kind.panel_count * kind.panels.columns, parts)
