"""The product with a coded dense matrix on a TPU."""

import jax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..formats.coded import CodedMatrix
from ..tpu.coded import MOST_PANELS, block_matmul, unsupported_coded
from ..tpu.common import LANES, SUBLANES
from . import launches
from .launches import Blocking
from .matrix import Dense

_MOST_ROWS = 512


def unsupported(matrix: CodedMatrix, dtype: DTypeLike) -> str | None:
    return unsupported_coded([matrix], _padded_outputs(matrix), dtype)


def product(x: jax.Array, matrix: Dense) -> jax.Array:
    return launches.product(block_matmul, x, matrix, _blocking(len(x), matrix))


def product_back(d_out: jax.Array, matrix: Dense) -> jax.Array:
    return launches.product_back(block_matmul, d_out, matrix, _blocking(len(d_out), matrix))


def _blocking(tokens: int, matrix: Dense) -> Blocking:
    return Blocking(min(max(pl.next_power_of_2(tokens), SUBLANES), _MOST_ROWS), _padded_outputs(matrix.coded[0]))


def _padded_outputs(matrix: CodedMatrix) -> int:
    """To equal groups of panels, as a vocabulary's count of them may be prime."""
    groups = pl.cdiv(matrix.panel_count, MOST_PANELS)
    return groups * pl.cdiv(matrix.panel_count, groups) * LANES
