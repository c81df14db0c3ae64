"""The arithmetic of coded weights in the fewest of a GPU's instructions, which are what its products wait for.

Each code first becomes a float that is off by a known amount, and the factors make up for that. That costs one
instruction for a run of weights rather than for each. The weights have the values of `weights_from`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..formats.coded.decode import SMALL_FLOATS, field_values, weights_from
from ..formats.coded.encoding import KINDS, Encoding, Factor, Kind
from ..formats.coded.tiles import EACH_BYTE, Arithmetic
from .floats import from_half, half_gain, small_floats
from .inline import pick_bytes


@dataclasses.dataclass(frozen=True)
class GpuArithmetic(Arithmetic):
    layout: Any  # Of the codes' words.

    def values(self, fields: jax.Array, kind: Kind) -> jax.Array:
        return (small_floats if kind in SMALL_FLOATS else field_values)(fields, kind)

    def codes(self, words: jax.Array, encoding: Encoding) -> list[jax.Array]:
        """A whole number has `_bias` added, and a small float is divided by `half_gain`."""
        bits = KINDS[encoding.codes][0]
        if encoding.codes in SMALL_FLOATS:
            even, odd = self._in_halves(words, encoding.codes)
            return [from_half(x) for x in (even, odd, even >> 16, odd >> 16)]
        # The constant is the bias as a float32, and a code takes the place of the byte that counts its ones.
        constant, place = int(np.float32(_bias(encoding.codes)).view(np.uint32)), 2 if bits < 8 else 1
        words = words & (2**bits - 1) * EACH_BYTE if bits < 8 else words
        selectors = (0x7654 & ~(15 << 4 * place) | byte << 4 * place for byte in range(4))
        return [lax.bitcast_convert_type(pick_bytes(words, constant, x, self.layout), jnp.float32) for x in selectors]

    def weights(self, encoding: Encoding, codes: jax.Array, factors: list[jax.Array]) -> jax.Array:
        if encoding.codes[0] != "u":
            gain = [factors[0] * half_gain(encoding.codes)] if encoding.codes in SMALL_FLOATS else factors[:1]
            return weights_from(encoding, codes, [*gain, *factors[1:]])
        zero, *rest = factors if isinstance(encoding.zero, Factor) else [encoding.zero, *factors]
        zero, kinds = zero + _bias(encoding.codes), [factor.kind for factor in encoding.scales + encoding.offsets]
        if encoding.codes != "u8" and kinds in (["f16"], ["bf16"]):  # Both products then fit a float32.
            return codes * rest[0] - zero * rest[0]
        return weights_from(dataclasses.replace(encoding, zero=0), codes - zero, rest)

    def _in_halves(self, words: jax.Array, kind: Kind) -> list[jax.Array]:
        """Two float16 in a word, from the small floats in its even bytes, and two from those in its odd ones."""
        if kind == "e4m3":
            return [x >> 1 & 0x3F803F80 | x & jnp.uint32(0x80008000) for x in (words << 8, words)]
        assert kind == "e2m1"  # It fits a float16's high byte, so all four are moved at once.
        high = words << 1 & 0x0E * EACH_BYTE | words << 4 & jnp.uint32(0x80 * EACH_BYTE)
        return [pick_bytes(high, 0, selector, self.layout) for selector in (0x2404, 0x3414)]


def _bias(kind: Kind) -> int:
    return 2**15 if kind == "u8" else 2**7
