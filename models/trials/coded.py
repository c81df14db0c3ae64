"""The coded matrices that kernels are tried on: those of a model's own encodings.

For a plain model, an accelerator's kernels are tried on those of `--weight_dtype=int4`.
"""

import jax.numpy as jnp
from jax.typing import DTypeLike

from ...kernels.backend import Backend
from ...kernels.formats.coded import PANELS, UNIT, Encoding
from ...kernels.formats.coded.encoding import plain
from ...kernels.formats.coded.layout import Slot, lay_out
from ...kernels.formats.coded.quantise import INT4
from ..architecture import EXPERT_MATRICES, Architecture


def dense_encodings(architecture: Architecture) -> list[Encoding]:
    """Of the matrices that `linear` multiplies by."""
    others = *EXPERT_MATRICES, *["embedding"] * (not architecture.tied_head)
    return list(dict.fromkeys(encoding for (_, path), encoding in architecture.encodings if path not in others))


def expert_slots(architecture: Architecture, dtype: DTypeLike, backend: Backend) -> list[Slot]:
    """One for each way in which layers' experts are encoded."""
    assert architecture.moe is not None
    width, hidden, unquantised = architecture.moe.width, architecture.hidden, plain(jnp.dtype(dtype))
    layers = dict.fromkeys(
        tuple(architecture.encoding_of.get((layer, path), unquantised) for path in EXPERT_MATRICES)
        for layer in architecture.expert_layers
    )
    if list(layers) == [(unquantised,) * 3]:
        layers = [(INT4,) * 3] * backend.name.startswith("pallas")
    if width % UNIT or hidden % UNIT:
        return []
    return [
        lay_out([(gate, width, hidden), (up, width, hidden), (down, hidden, width)], PANELS[backend.platform])
        for gate, up, down in layers
    ]


def dense_slots(architecture: Architecture, backend: Backend) -> list[Slot]:
    """A square matrix in each encoding."""
    hidden, encodings = architecture.hidden, dense_encodings(architecture) or [INT4] * backend.is_pallas("linear")
    return [lay_out([(each, hidden, hidden)], PANELS[backend.platform]) for each in encodings if hidden % UNIT == 0]
