"""4-bit AWQ, as packed for its GEMM kernel. Its tensors have the inputs first, and a word holds eight outputs."""

import dataclasses

from ....kernels.formats.coded import Encoding, Factor
from ....kernels.formats.coded.encoding import Kind
from ...hf.config import Config
from ..stored import Stored
from .common import FLOAT_KINDS, Matrix, Quantisation, Reader, across_outputs, all_but, names_in, span_of, unsupported

_PLACES = 0, 4, 1, 5, 2, 6, 3, 7


@dataclasses.dataclass(frozen=True)
class Awq:
    span: int
    scale: Kind = "f16"

    @property
    def encoding(self) -> Encoding:
        return Encoding("AWQ", "u4", Factor("u8", self.span), (Factor(self.scale, self.span),))

    def open(self, matrix: Matrix) -> Stored:
        groups, outputs, read = matrix.groups(self.span), matrix.outputs, matrix.files.read

        def packed(suffix: str, count: int) -> Reader:
            name = matrix.take(suffix, ["I32"], (*matrix.stack, count, -(-outputs // 8)))
            return lambda rows: across_outputs(read(name, row=(-(-outputs // 8),)).T, rows, _PLACES)

        codes, zeros = packed(".qweight", matrix.inputs), packed(".qzeros", groups)
        scales = matrix.take(".scales", FLOAT_KINDS, (groups, outputs))
        encoding = dataclasses.replace(self, scale=matrix.kind(".scales")).encoding
        return matrix.stored(encoding, codes, zeros, lambda rows: read(scales, row=(outputs,))[:, rows].T)


def read_config(settings: Config) -> Quantisation:
    if (bits := settings.get("bits", int, 4)) != 4:
        raise unsupported(settings, f"{bits}-bit AWQ", "4 bits")
    form = settings.get("version", str, settings.get("format", str, "gemm")).lower()
    if (form := "llm-awq" if settings.values.get("backend") == "llm-awq" else form) != "gemm":
        raise unsupported(settings, f"AWQ packed for {form}", "version=gemm")
    if not settings.get("zero_point", bool, True):
        raise unsupported(settings, "AWQ with no zero points", "zero_point=true")
    names, scheme = (
        names_in(settings, "modules_to_not_convert"),
        Awq(span_of(settings, settings.get("group_size", int, 128))),
    )
    return all_but(scheme, lambda module: any(name in module for name in names))
