"""An encoding of every shape that the readers make, and coded arrays of random matrices."""

import numpy as np

from pagedmoe.kernels.formats.coded import DTYPE, PANELS, Encoding, Factor
from pagedmoe.kernels.formats.coded.layout import lay_out, slot_shape
from pagedmoe.kernels.formats.coded.packing import pack
from pagedmoe.kernels.formats.coded.random import random_matrix

_HALF, _TWO_LEVELS = (Factor("f16", 32),), (Factor("f16", 256), Factor("u8", 32))
ENCODINGS = {
    encoding.name: encoding
    for encoding in [
        Encoding("Q4_0", "u4", 8, _HALF),
        Encoding("Q4_1", "u4", 0, _HALF, _HALF),
        Encoding("Q5_0", "u5", 16, _HALF),
        Encoding("Q8_0", "u8", 128, _HALF),
        Encoding("Q4_K", "u4", 0, _TWO_LEVELS, _TWO_LEVELS),
        Encoding("Q5_K", "u5", 0, _TWO_LEVELS, _TWO_LEVELS),
        Encoding("Q6_K", "u6", 32, (Factor("f16", 256), Factor("i8", 16))),
        Encoding("int6", "u6", 32, _HALF),
        Encoding("AWQ", "u4", Factor("u8", 128), (Factor("f16", 128),)),
        Encoding("W4A16", "u4", 8, (Factor("bf16"),)),
        Encoding("MXFP4", "e2m1", 0, (Factor("e8m0", 32),)),
        Encoding("NVFP4", "e2m1", 0, (Factor("f32"), Factor("e4m3", 16))),
        Encoding("FP8", "e4m3", 0, (Factor("f32", 128),)),
        Encoding("bfloat16", "bf16"),
    ]
}


def coded_slots(platform, matrices, count, seed=0):
    """From (name, outputs, inputs) for each matrix: their layout, words for `count` slots, and each slot's weights."""
    rng, slot = (
        np.random.default_rng(seed),
        lay_out([(ENCODINGS[name], *shape) for name, *shape in matrices], PANELS[platform]),
    )
    words, values = np.full((count, *slot_shape([slot])), 2**32 - 1, DTYPE), []
    for row in words:
        made = [random_matrix(rng, ENCODINGS[name], *shape, shape[1] ** -0.5) for name, *shape in matrices]
        for encoded, matrix in zip(made, slot, strict=True):
            pack(encoded.part(0, matrix.outputs, matrix.inputs), matrix, row[0, matrix.first_row : matrix.end_row])
        values.append([encoded.values() for encoded in made])
    return slot, words, values
