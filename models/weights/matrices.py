"""The matrices that may be quantised, and the encodings that `--weight_dtype` gives them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ...common.errors import UserError
from ...kernels.formats.coded import Encoded, Encoding
from ...kernels.formats.coded.encoding import plain
from ...kernels.formats.coded.quantise import INT4, INT6, INT8, quantise
from ..architecture import EXPERT_MATRICES, Architecture, MatrixKey
from ..network.decoder import Decoder, named_parameters

# For the layers, and for the embedding and the head. In 4 bits those two would cost more than all the others.
WEIGHT_DTYPES = {"int8": (INT8, INT8), "int4": (INT4, INT6)}


def matrix_shapes(architecture: Architecture) -> dict[MatrixKey, tuple[int, int]]:
    """The outputs and the inputs of each. A tied head is not listed."""
    table, moe = (architecture.vocabulary, architecture.hidden), architecture.moe
    shapes: dict[MatrixKey, tuple[int, int]] = {(None, "embedding"): table}
    shapes |= {} if architecture.tied_head else {(None, "head"): table}
    for module, layers in Decoder(dataclasses.replace(architecture, encodings=()), np.dtype(np.float32)).stacks():
        for path, parameter in named_parameters(module):
            _, *shape = parameter.get_value().shape
            shapes |= {
                (layer, path): (shape[0], shape[1]) for layer in layers if len(shape) == 2 and not parameter.never_coded
            }
    if moe:
        sizes = (moe.width, architecture.hidden), (moe.width, architecture.hidden), (architecture.hidden, moe.width)
        for path, shape in zip(EXPERT_MATRICES, sizes, strict=True):
            shapes |= {(layer, path): shape for layer in architecture.expert_layers}
    return shapes


def with_weight_dtype(architecture: Architecture, weight_dtype: str, experts: bool = True) -> Architecture:
    """Routers stay as they are, since they are small and an error in one changes which experts are chosen."""
    if architecture.encodings:
        names = ", ".join(sorted({encoding.name for _, encoding in architecture.encodings}))
        raise UserError(f"This model is already quantised ({names}), and is run as it is; leave out --weight_dtype")
    in_layers, of_tables = WEIGHT_DTYPES[weight_dtype]
    encodings = tuple(
        ((layer, path), of_tables if layer is None else in_layers)
        for layer, path in matrix_shapes(architecture)
        if not path.startswith("moe.") and (experts or path not in EXPERT_MATRICES)
    )
    return dataclasses.replace(architecture, encodings=encodings)


def drafter_expert_encodings(
    architecture: Architecture, encodings: Mapping[MatrixKey, Encoding | None]
) -> dict[MatrixKey, Encoding | None]:
    """Those that replace the stored `encodings` of a drafting layer's experts, which change no answer.

    Every slot has room for the largest expert, and quantised releases often leave that layer's plain.
    """
    if (moe := architecture.moe) is None or architecture.drafter is None:
        return {}

    def bits(layer: Sequence[Encoding | None]) -> float:
        inputs = architecture.hidden, architecture.hidden, moe.width
        return sum(each.bits(size) if each else 16 for each, size in zip(layer, inputs, strict=True))

    *others, own = ([encodings.get((n, path)) for path in EXPERT_MATRICES] for n in architecture.expert_layers)
    chosen = [None] * 3
    if any(map(any, others)):
        room, choices = max(map(bits, others)), [own, [INT8] * 3, [INT6] * 3, [INT4] * 3]
        chosen = next((each for each in choices if bits(each) <= room), min(choices, key=bits))
    return {(architecture.drafter, path): each for path, each in zip(EXPERT_MATRICES, chosen, strict=True)}


def in_encoding(stored: Encoded | np.ndarray, encoding: Encoding, dtype: np.dtype, key: MatrixKey) -> Encoded:
    """Rows of a matrix as they were read. Only those that were stored plain are ever converted."""
    if isinstance(stored, np.ndarray):
        stored = (
            Encoded.of_plain(stored.astype(dtype, copy=False))
            if encoding == plain(dtype)
            else quantise(stored, encoding)
        )
    if not stored.is_finite():
        where = key[1] if key[0] is None else f"{key[1]} of layer {key[0]}"
        raise UserError(
            f"The matrix {where} has a weight that is NaN or too large for {encoding.name}; download it again"
        )
    return stored
