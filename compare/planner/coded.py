"""How an op reads a matrix, which may be coded."""

from typing import NamedTuple

from ...kernels.backend import BackendName
from ...kernels.formats.coded.encoding import KINDS, Encoding
from .roofline import Roofline


class Reading(NamedTuple):
    size: float  # Bytes as it is stored.
    decoded: float = 0  # The bytes of plain weights that are made of it.
    speed: float = 1  # Of its arithmetic, against that with a plain matrix.


def reading(
    inputs: int, outputs: int, encoding: Encoding | None, kernels: BackendName, roofline: Roofline, backward: bool
) -> Reading:
    """The native kernels multiply whole-number and FP4 codes without decoding them, but not for a gradient."""
    plain = inputs * outputs * roofline.itemsize
    if encoding is None:
        return Reading(plain)
    size = inputs * outputs * encoding.cut(inputs).bits(inputs) / 8
    if kernels == "native" and not backward and (encoding.codes.startswith("u") or encoding.codes == "e2m1"):
        return Reading(size, speed=roofline.integer_speed(KINDS[encoding.codes][0]))
    return Reading(size, plain)


def together(readings: list[Reading], count: int) -> Reading:
    """The mean of `count` groups of matrices, all with as many weights."""
    sizes, decoded, speeds = zip(*readings, strict=True)
    return Reading(sum(sizes) / count, sum(decoded) / count, len(speeds) / sum(1 / speed for speed in speeds))
