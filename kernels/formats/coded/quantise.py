"""The encodings of `--weight_dtype`: a signed code for each weight, and a float16 scale for each 32 inputs.

Every step is one rounded float32 operation or a sum in a fixed order, so every machine makes the same model. A change
here changes the model that adapters were trained on.
"""

import numpy as np

from .encoded import Encoded
from .encoding import KINDS, UNIT, Encoding, Factor

_SCALE = (Factor("f16", UNIT),)
_STRIP_WEIGHTS = 2**16  # NumPy then works within a core's own cache.

INT8, INT6, INT4 = (
    Encoding("int8", "u8", 128, _SCALE),
    Encoding("int6", "u6", 32, _SCALE),
    Encoding("int4", "u4", 8, _SCALE),
)


def quantise(matrix: np.ndarray, encoding: Encoding) -> Encoded:
    """From floats [outputs, inputs]. A weight that is not finite, or too large, gives a scale that is not finite."""
    outputs, inputs = matrix.shape
    codes, scales = np.empty((outputs * inputs // UNIT, UNIT), np.uint8), np.empty(outputs * inputs // UNIT, np.float16)
    groups, step = matrix.reshape(-1, UNIT), _STRIP_WEIGHTS // UNIT
    with np.errstate(all="ignore"):
        for first in range(0, len(groups), step):
            strip = slice(first, first + step)
            own, scales[strip] = _fit(groups[strip].astype(np.float32).T.copy(), 2 ** (KINDS[encoding.codes][0] - 1))
            codes[strip] = own.T
    return Encoded(encoding, codes.reshape(matrix.shape), (scales.reshape(outputs, -1),))


def _fit(values: np.ndarray, zero: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes [32, groups] and the scales.

    The weight of largest size first gets the lowest code, which has no opposite. The scale is then fitted to those
    codes by least squares, and the codes are chosen again.
    """

    def nearest(scales: np.ndarray) -> np.ndarray:
        steps = values * np.where(scales == 0, 0, 1 / scales)
        return np.clip(np.rint(steps, out=steps), -zero, zero - 1, out=steps)

    low, high = values.min(0), values.max(0)
    codes = nearest(np.where(high > -low, high, low) / -zero)
    scales = ((values * codes).sum(0) / np.maximum((codes * codes).sum(0), 1)).astype(np.float16)
    return (nearest(scales.astype(np.float32)) + zero).astype(np.uint8), scales
