"""4-bit GPTQ. Its tensors have the inputs first; a word holds eight inputs' codes, or eight outputs' zeros."""

import dataclasses

import numpy as np

from ....kernels.formats.coded import Encoding, Factor
from ....kernels.formats.coded.encoding import Kind
from ...hf.config import Config
from ..stored import Stored
from .common import FLOAT_KINDS, HEAD, Matrix, Quantisation, across_outputs, any_of, nibbles, span_of, unsupported


@dataclasses.dataclass(frozen=True)
class Gptq:
    span: int
    symmetric: bool
    zeros_less_one: bool  # As in the first version of the format.
    scale: Kind = "f16"

    @property
    def encoding(self) -> Encoding:
        return Encoding(
            "GPTQ", "u4", 8 if self.symmetric else Factor("u8", self.span), (Factor(self.scale, self.span),)
        )

    def open(self, matrix: Matrix) -> Stored:
        groups, outputs, read = matrix.groups(self.span), matrix.outputs, matrix.files.read
        words = matrix.take(".qweight", ["I32"], (*matrix.stack, matrix.inputs // 8, outputs))
        packed_zeros = matrix.take(".qzeros", ["I32"], (groups, -(-outputs // 8)))
        scales = matrix.take(".scales", FLOAT_KINDS, (groups, outputs))
        matrix.check_order(".g_idx", self.span)

        def zeros(rows: slice) -> np.ndarray:
            # The one was taken from whole words, so a zero of 0 has borrowed from its neighbour.
            held = read(packed_zeros, row=(-(-outputs // 8),)).view("<u4") + 0x11111111 * self.zeros_less_one
            return across_outputs(held.T, rows, range(8))

        def codes(rows: slice) -> np.ndarray:
            if self.symmetric and (zeros(rows) != 8).any():
                raise matrix.refusal(".qzeros", "has zeros other than 8, but the config says sym=true")
            return nibbles(np.ascontiguousarray(read(words, row=(outputs,))[:, rows].T))

        encoding = dataclasses.replace(self, scale=matrix.kind(".scales")).encoding
        factors = *([] if self.symmetric else [zeros]), lambda rows: read(scales, row=(outputs,))[:, rows].T
        return matrix.stored(encoding, codes, *factors)


def read_config(settings: Config) -> Quantisation:
    """GPTQModel's `dynamic` has other settings for some modules, or with `-:` leaves them out. The first match wins."""
    dynamic, usual = settings.section("dynamic"), _scheme(settings)
    rules = [
        (
            any_of(settings, [pattern[2:] if pattern.startswith(("-:", "+:")) else pattern]),
            None if pattern.startswith("-:") else _scheme(dynamic.section(pattern).with_defaults(**settings.values)),
        )
        for pattern in dynamic.values
    ]
    listed = settings.get("modules_in_block_to_quantize", list, [])
    endings = tuple(str(name) for names in listed for name in (names if isinstance(names, list) else [names]))
    has_head = settings.get("lm_head", bool, False)

    def choose(module: str) -> Gptq | None:
        wanted = has_head if module == HEAD else module.endswith(endings or "")
        return next((scheme for matches, scheme in rules if matches(module)), usual) if wanted else None

    return Quantisation(tuple(dict.fromkeys([usual, *(scheme for _, scheme in rules if scheme)])), choose)


def _scheme(settings: Config) -> Gptq:
    if (bits := settings.require("bits", int)) != 4:
        raise unsupported(settings, f"{bits}-bit GPTQ", "4 bits")
    form = settings.get("checkpoint_format", str, settings.get("format", str, "gptq")).lower()
    if (form := "marlin" if settings.values.get("is_marlin_format") else form) not in ("gptq", "gptq_v2"):
        raise unsupported(settings, f"GPTQ in the format {form}", "gptq or gptq_v2")
    if (pack := settings.get("pack_dtype", str, "int32")) != "int32":
        raise unsupported(settings, f"GPTQ packed as {pack}", "pack_dtype=int32")
    span = span_of(settings, settings.values.get("group_size", 128))
    if span and settings.get("desc_act", bool, False) and not settings.get("static_groups", bool, False):
        raise unsupported(settings, "GPTQ in act-order (desc_act)", "desc_act=false or static_groups=true")
    return Gptq(span, settings.get("sym", bool, True), form == "gptq")
