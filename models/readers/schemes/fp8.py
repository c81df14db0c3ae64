"""FP8 weights, with a scale for each block, output or matrix."""

import dataclasses

import numpy as np

from ....kernels.formats.coded import Encoding, Factor
from ....kernels.formats.coded.encoding import KINDS
from ...hf.config import Config
from ..stored import Stored
from .common import FLOAT_KINDS, Matrix, Quantisation, all_but, not_converted, span_of, unsupported


@dataclasses.dataclass(frozen=True)
class Fp8:
    """The outputs and inputs of a block. With none, the scales' shape tells what each is for."""

    height: int = 0
    span: int = 0

    @classmethod
    def in_blocks(cls, settings: Config, key: str) -> "Fp8":
        block = settings.require(key, list)
        if len(block) != 2 or type(block[0]) is not int or block[0] < 1:
            raise unsupported(settings, f"{key}={block}", "blocks such as [128, 128]")
        return cls(block[0], span_of(settings, block[1]))

    @property
    def encoding(self) -> Encoding:
        return Encoding("FP8", "e4m3", 0, (Factor("f32", self.span),))

    def open(self, matrix: Matrix) -> Stored:
        codes = matrix.rows("", ["F8_E4M3"], matrix.inputs)
        suffix = matrix.either("_scale", "_scale_inv")  # Both multiply the codes.
        halves = [matrix.outputs // 2] if matrix.stack else []  # Fused experts may have one for gate and one for up.
        heights = [self.height] if self.height else [matrix.outputs, 1, *halves]
        tiles = matrix.tiles(suffix, [*FLOAT_KINDS, "F8_E8M0", "U8"], heights, matrix.groups(self.span))

        def scales(rows: slice) -> np.ndarray:
            stored = tiles(rows)
            return (stored.view(KINDS["e8m0"][1]) if stored.itemsize == 1 else stored).astype(np.float32, copy=False)

        return matrix.stored(self.encoding, codes, scales)


def read_config(settings: Config) -> Quantisation:
    if (form := settings.get("fmt", str, "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise unsupported(settings, f"FP8 of the form {form}", "e4m3")
    scheme = Fp8.in_blocks(settings, "weight_block_size") if settings.values.get("weight_block_size") else Fp8()
    return all_but(scheme, not_converted(settings))
