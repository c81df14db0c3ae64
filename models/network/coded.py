"""The arrays that hold a decoder's quantised matrices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from ...common.errors import UserError
from ...kernels.backend import Backend
from ...kernels.formats.coded import DTYPE, PANELS, UNIT
from ...kernels.formats.coded.encoding import plain
from ...kernels.formats.coded.layout import Slot, lay_out, slot_shape
from ..architecture import Architecture, MatrixKey
from ..parallel.layout import Axis, Layout
from ..parallel.spreading import cut_by


def lay_out_matrices(
    architecture: Architecture,
    keys: Sequence[MatrixKey],
    shapes: Sequence[tuple[int, int]],
    dtype: np.dtype,
    backend: Backend,
) -> Slot:
    """A device's parts of some matrices, of these shapes. A plain one among them is held in the model's type."""
    encodings = [architecture.encoding_of.get(key, plain(dtype)) for key in keys]
    for (_, path), (_, inputs), encoding in zip(keys, shapes, encodings, strict=True):
        if inputs % UNIT:
            raise UserError(
                f"A device's part of {path} has {inputs} inputs, but {encoding.name} needs a multiple of {UNIT}; "
                "use the model unquantised, or if it is on a --mesh, a smaller tensor axis"
            )
    return lay_out([(each, *shape) for each, shape in zip(encodings, shapes, strict=True)], PANELS[backend.platform])


def whole_hidden(axes: Sequence[Axis]) -> list[Axis]:
    """`fsdp` cuts a coded matrix's rows of words instead of its hidden axis, so that a gather gives one matrix."""
    return [axis._replace(name=None) if axis.name == "hidden" else axis for axis in axes]


def describe_coded(
    parameter: nnx.Param, keys: Sequence[MatrixKey], layout: Layout, dtype: np.dtype, backend: Backend, sharding: Any
) -> None:
    """Makes a described parameter words [layers, rows, columns], if any of its layers' `keys` is quantised."""
    architecture = layout.architecture
    if not any(key in architecture.encoding_of for key in keys):
        return
    outputs, inputs = layout.cuts(whole_hidden(parameter.axes[-2:]))
    slots = [lay_out_matrices(architecture, [key], [(outputs.size, inputs.size)], dtype, backend) for key in keys]
    (_, rows, columns), layers = slot_shape(slots), parameter.get_value().shape[:-2]
    mesh_axes = *outputs.mesh_axes, *inputs.mesh_axes, *layout.mesh_axes("hidden")
    shape = *layers, -(-rows // layout.parts("hidden")) * layout.shape.size(mesh_axes), columns
    parts = jax.P(*[None] * len(layers), mesh_axes or None, None)
    parameter.set_value(jax.ShapeDtypeStruct(shape, DTYPE, sharding=cut_by(sharding, parts)))
    parameter.set_metadata(parts=parts, coded=tuple(matrix for (matrix,) in slots))
