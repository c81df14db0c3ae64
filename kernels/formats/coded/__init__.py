"""Matrices as quantised checkpoints release them: a small code for each weight, and factors for groups of inputs.

    encoding.py  what the codes and factors of a matrix mean
    encoded.py   a matrix on the host, as a reader or the quantiser gives it
    layout.py    where its bits are in device memory
    packing.py   from the host's form to those words
    decode.py    from those words to weights, in XLA
    native.py    the layout as the CPU's kernels are told it
    quantise.py  the encodings of `--weight_dtype`
    random.py    matrices for trials

No op unpacks a whole matrix: each back end's kernels decode as they read.
"""

from .encoded import Encoded
from .encoding import UNIT, Encoding, Factor
from .layout import DTYPE, PANELS, Coded, CodedMatrix, Panels

__all__ = ["DTYPE", "PANELS", "UNIT", "Coded", "CodedMatrix", "Encoded", "Encoding", "Factor", "Panels"]
