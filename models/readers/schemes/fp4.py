"""FP4 weights, two to a byte: MXFP4 and NVFP4."""

import dataclasses

import numpy as np

from ....kernels.formats.coded import Encoding, Factor
from ...hf.config import Config
from ..stored import Stored
from .common import Matrix, Quantisation, Reader, all_but, nibbles, not_converted


@dataclasses.dataclass(frozen=True)
class Mxfp4:
    """A power of two for each 32 weights. The fields are its tensors' suffixes."""

    codes: str = "_blocks"
    scales: str = "_scales"

    @property
    def encoding(self) -> Encoding:
        return Encoding("MXFP4", "e2m1", 0, (Factor("e8m0", 32),))

    def open(self, matrix: Matrix) -> Stored:
        row = (matrix.groups(32), 16) if self.codes == "_blocks" else (matrix.inputs // 2,)
        codes = _codes(matrix, self.codes, *row)
        return matrix.stored(self.encoding, codes, matrix.rows(self.scales, ["U8", "F8_E8M0"], matrix.groups(32)))


@dataclasses.dataclass(frozen=True)
class Nvfp4:
    """An FP8 scale for each 16 weights, and a number for the matrix, which compressed-tensors divides by."""

    codes: str = ""
    overall: str = "_scale_2"
    divides: bool = False

    @property
    def encoding(self) -> Encoding:
        return Encoding("NVFP4", "e2m1", 0, (Factor("f32"), Factor("e4m3", 16)))

    def open(self, matrix: Matrix) -> Stored:
        codes = _codes(matrix, self.codes, matrix.inputs // 2)
        scales = matrix.rows("_scale", ["F8_E4M3"], matrix.groups(16))
        overall = matrix.tiles(self.overall, ["F32"], [matrix.outputs])

        def inverse(rows: slice) -> np.ndarray:
            with np.errstate(divide="ignore"):  # The loader names a matrix that is not finite.
                return 1 / overall(rows)

        return matrix.stored(self.encoding, codes, inverse if self.divides else overall, scales)


def read_config(settings: Config) -> Quantisation:
    """transformers' `mxfp4` is for experts only."""
    ignored = not_converted(settings)
    return all_but(Mxfp4(), lambda module: ignored(module) or not ("experts" in module or "_moe." in module))


def _codes(matrix: Matrix, suffix: str, *row: int) -> Reader:
    packed = matrix.rows(suffix, ["U8"], *row)
    return lambda rows: nibbles(packed(rows))[:, : matrix.inputs]
