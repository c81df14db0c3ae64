"""Experts in 8.5 or 4.5 bits a weight. `layout.py` has the format.

No op unpacks them: each back end's expert kernels dequantise as they read.
"""

from .layout import BITS, DTYPE, GROUP, Quantised, quantised_shape

__all__ = ["BITS", "DTYPE", "GROUP", "Quantised", "quantised_shape"]
