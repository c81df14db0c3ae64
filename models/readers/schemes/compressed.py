"""compressed-tensors, as llm-compressor writes it: its config, and its packed integers."""

import dataclasses
import re

import numpy as np

from ....kernels.formats.coded import Encoding, Factor
from ....kernels.formats.coded.encoding import Kind
from ...hf.config import Config
from ..stored import Stored
from . import common
from .common import FLOAT_KINDS, Matrix, Quantisation, Scheme, span_of, unsupported
from .fp4 import Mxfp4, Nvfp4
from .fp8 import Fp8

_KINDS: dict[str, Kind] = {"float16": "f16", "float32": "f32"}
_FORMATS = {
    ("int", 4): ("pack-quantized",),
    ("int", 8): ("pack-quantized",),
    ("float", 8): ("float-quantized", "naive-quantized"),
    ("float", 4): ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}
_SUPPORTED = "pack-quantized int4 or int8, float-quantized FP8, nvfp4-pack-quantized or mxfp4-pack-quantized"


@dataclasses.dataclass(frozen=True)
class PackedIntegers:
    """A word holds the codes of neighbouring inputs, or the zeros of neighbouring outputs. Both are made unsigned."""

    bits: int
    span: int
    symmetric: bool
    scale: Kind

    @property
    def encoding(self) -> Encoding:
        zero = 2 ** (self.bits - 1) if self.symmetric else Factor("u8", self.span)
        return Encoding(f"W{self.bits}A16", "u4" if self.bits == 4 else "u8", zero, (Factor(self.scale, self.span),))

    def open(self, matrix: Matrix) -> Stored:
        in_word, groups, outputs = 32 // self.bits, matrix.groups(self.span), matrix.outputs
        packed = matrix.rows("_packed", ["I32"], -(-matrix.inputs // in_word))
        factors = [matrix.tiles("_scale", FLOAT_KINDS, [1] if self.span else [1, outputs], groups)]
        matrix.check_order("_g_idx", self.span)
        if matrix.info("_shape"):
            matrix.take("_shape", ["I64", "I32"], (len(matrix.shape),))
        if not self.symmetric:
            words = -(-outputs // in_word)
            name = matrix.take("_zero_point", ["I32"], (*matrix.stack, words, groups))

            def zeros(rows: slice) -> np.ndarray:
                index, first = divmod(rows.start, outputs)
                own = matrix.files.read(name, slice(index * words, (index + 1) * words), (groups,))
                return common.across_outputs(own, slice(first, first + rows.stop - rows.start), range(in_word))

            factors.insert(0, zeros)

        def codes(rows: slice) -> np.ndarray:
            return (common.nibbles(packed(rows)) if self.bits == 4 else packed(rows).view(np.uint8))[:, : matrix.inputs]

        return matrix.stored(dataclasses.replace(self, scale=matrix.kind("_scale")).encoding, codes, *factors)


def read_config(settings: Config) -> Quantisation:
    """As in the library, a module's own name wins over a pattern, and a pattern over its class."""
    if (sparsity := settings.section("sparsity_config").get("format", str, "dense")) != "dense":
        raise unsupported(settings, f"the sparse format {sparsity}", _SUPPORTED)
    if settings.section("transform_config").values:
        raise unsupported(settings, "rotated weights (transform_config)", "no transforms")
    section, targets = settings.section("config_groups"), dict[str, Scheme]()
    for group in map(section.section, section.values):
        if group.section("weights").values:
            targets |= dict.fromkeys(common.names_in(group, "targets"), _scheme(settings, group))
    ignored = common.any_of(settings, map(_pattern, common.names_in(settings, "ignore")))
    rules = [(common.any_of(settings, [_pattern(t)]), targets[t]) for t in sorted(targets) if t.startswith("re:")]

    def choose(module: str) -> Scheme | None:
        matched = (scheme for matches, scheme in rules if matches(module))
        return None if ignored(module) else targets.get(module) or next(matched, targets.get("Linear"))

    return Quantisation(tuple(dict.fromkeys(targets.values())), choose)


def _pattern(target: str) -> str:
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"


def _scheme(settings: Config, group: Config) -> Scheme:
    weights, form = group.section("weights"), group.get("format", str, settings.get("format", str, "dense"))
    kind, bits = weights.get("type", str, "int").lower(), weights.get("num_bits", int, 8)
    if (kind, bits) not in _FORMATS or form not in (*_FORMATS[kind, bits], "mixed-precision"):
        raise unsupported(settings, f"{bits}-bit {kind} weights in the format {form}", _SUPPORTED)
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise unsupported(settings, "weights in act-order (actorder=group)", "actorder=weight, or none")
    span, symmetric = span_of(settings, weights.get("group_size", int, -1)), weights.get("symmetric", bool, True)
    strategy = weights.get("strategy", str, "group" if span else "channel").lower()
    if kind == "int" and (strategy in ("group", "channel") or (strategy == "tensor" and symmetric)):
        return PackedIntegers(bits, span, symmetric, _KINDS.get(settings.get("model_dtype", str, ""), "bf16"))
    if kind == "float" and symmetric:
        if bits == 8 and strategy in ("tensor", "channel", "group", "block"):
            return Fp8.in_blocks(weights, "block_structure") if strategy == "block" else Fp8(1 if span else 0, span)
        if bits == 4 and (strategy, span) == ("tensor_group", 16):
            return Nvfp4("_packed", "_global_scale", divides=True)
        if bits == 4 and (strategy, span) == ("group", 32):
            return Mxfp4("_packed", "_scale")
    what = f"{'' if symmetric else 'a'}symmetric {bits}-bit {kind} weights by {strategy}{f' of {span}' * bool(span)}"
    raise unsupported(settings, what, "one of the library's usual schemes, such as W4A16, FP8 or NVFP4")
