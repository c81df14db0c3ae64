"""Random matrices in any encoding, for trying kernels and for running a model with no download."""

import numpy as np

from .encoded import Encoded
from .encoding import KINDS, Encoding, Factor, Kind


def random_matrix(rng: np.random.Generator, encoding: Encoding, outputs: int, inputs: int, size: float) -> Encoded:
    """Its weights are around zero and of about that `size`. Every code and factor varies."""

    def draw(kind: Kind, count: int, around: float) -> np.ndarray:
        values = around * rng.uniform(0.5, 1.5, (outputs, count))
        return (values * rng.choice([-1, 1], values.shape) if kind == "i8" else values).astype(KINDS[kind][1])

    def product(factors: tuple[Factor, ...], around: float) -> list[np.ndarray]:
        """Those that hold only whole numbers or few exponents are near 16, and the last of the others makes up."""
        fixed = [factor.kind in ("u8", "i8", "e4m3") for factor in factors]
        rest = around / 16 ** sum(fixed)
        return [draw(f.kind, f.count(inputs), 16 if own else rest) for f, own in zip(factors, fixed, strict=True)]

    bits, dtype = KINDS[encoding.codes]
    if encoding.codes[0] == "u":
        codes, spread, middle = (
            rng.integers(2**bits, size=(outputs, inputs), dtype=dtype),
            2**bits / 3.5,
            2 ** (bits - 1),
        )
    else:
        spread, middle = {"e2m1": 2.5, "e4m3": 2.0}.get(encoding.codes, size), 0
        codes = (rng.standard_normal((outputs, inputs), np.float32) * spread).astype(dtype)
    zeros = [draw(encoding.zero.kind, encoding.zero.count(inputs), middle)] if isinstance(encoding.zero, Factor) else []
    scales, offsets = product(encoding.scales, size / spread), product(encoding.offsets, -middle * size / spread)
    return Encoded(encoding, codes, (*zeros, *scales, *offsets))
