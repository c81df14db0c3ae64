"""A quantised matrix on the host, with nothing packed."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from .encoding import KINDS, Encoding, Factor, Kind, plain


class Encoded(NamedTuple):
    """Every array has the host type of its kind, or is an unsigned view of that. They may be strided or broadcast."""

    encoding: Encoding
    codes: np.ndarray  # [outputs, inputs]
    factors: tuple[np.ndarray, ...] = ()  # [outputs, count] for each of `encoding.factors`.

    @classmethod
    def of_plain(cls, values: np.ndarray) -> "Encoded":
        return cls(plain(values.dtype), values)

    def values(self) -> np.ndarray:
        """float32 [outputs, inputs]."""
        encoding, inputs = self.encoding, self.codes.shape[1]
        factors = (
            _floats(array, factor.kind).repeat(factor.span or inputs, 1)[:, :inputs]
            for array, factor in zip(self.factors, encoding.factors, strict=True)
        )
        zero = next(factors) if isinstance(encoding.zero, Factor) else np.float32(encoding.zero)
        scales, offsets = [next(factors) for _ in encoding.scales], list(factors)
        values = (_floats(self.codes, encoding.codes) - zero) * np.prod(scales, 0, np.float32)
        return values + np.prod(offsets, 0) if offsets else values

    def is_finite(self) -> bool:
        """The kernels' decoders would take the bits of a NaN or an infinity for a large number."""
        kinds: list[Kind] = [self.encoding.codes, *(factor.kind for factor in self.encoding.factors)]
        return all(map(_is_finite, (self.codes, *self.factors), kinds))

    def part(self, first: int, outputs: int, inputs: int) -> "Encoded":
        """So many `inputs` from `first`, a multiple of that, in `encoding.cut(inputs)`. Zeros fill up the shape."""
        encoding, present = self.encoding.cut(inputs), min(inputs, max(self.codes.shape[1] - first, 0))

        def padded(array: np.ndarray, count: int) -> np.ndarray:
            missing = (0, outputs - len(array)), (0, count - array.shape[1])
            return array if array.shape == (outputs, count) else np.pad(bits_of(array), missing)

        def runs(array: np.ndarray, old: Factor, new: Factor) -> np.ndarray:
            if old == new and old.span:
                return padded(array[:, first // old.span :][:, : new.count(present)], new.count(inputs))
            starts = np.arange(first, first + present, new.span or inputs)
            return padded(array[:, starts // (old.span or self.codes.shape[1])], new.count(inputs))

        factors = map(runs, self.factors, self.encoding.factors, encoding.factors)
        return Encoded(encoding, padded(self.codes[:, first : first + inputs], inputs), tuple(factors))


def bits_of(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def _floats(array: np.ndarray, kind: Kind) -> np.ndarray:
    return array.view(KINDS[kind][1]).astype(np.float32)


def _is_finite(array: np.ndarray, kind: Kind) -> bool:
    if kind[0] in "ui" or kind == "e2m1" or not array.size:
        return True
    dtype = KINDS[kind][1]
    largest, bits = bits_of(np.array([ml_dtypes.finfo(dtype).max], dtype))[0], bits_of(array)
    return bool((bits if kind == "e8m0" else bits & (np.iinfo(bits.dtype).max >> 1)).max() <= largest)
