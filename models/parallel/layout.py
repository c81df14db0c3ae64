"""Which part of every array each device holds: the table from logical axes to mesh axes, and what follows from it.

A step runs whole under one `shard_map`, so the decoder, the pager and the kernels see a device's own arrays.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...kernels.numerics import row_major
from ..architecture import Architecture, Axis
from .mesh import AXES, MeshShape

# LoRA's factors, and Adam's moments of them, have the logical axes of the matrix that they adapt.
RULES: dict[str, tuple[str, ...]] = {
    "tokens": ("data", "fsdp", "expert"),  # Also sequences, their KV pages and their sampler's state.
    "hidden": ("fsdp",),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "width": ("tensor",),  # Of an MLP or an expert.
    "vocabulary": ("tensor",),
    "experts": ("fsdp", "expert"),
    "pager": AXES,  # The pool, the slots and their tables: each device pages by itself.
}

_WIDTH_MULTIPLE = 32  # Every back end's kernels take it.

type Placement = tuple[tuple[int, ...], ...]  # [L][E] each expert's place among its layer's, in the order of devices.


class Cut(NamedTuple):
    """Part i of an axis has `size` items from `starts[i]`. Those past the axis's end are zeros."""

    mesh_axes: tuple[str, ...]
    size: int
    starts: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    architecture: Architecture
    shape: MeshShape = dataclasses.field(default_factory=MeshShape)
    mesh: Any = None  # JAX's, of that shape. Planning needs none.
    placement: Placement | None = None  # None puts neighbours together.

    def mesh_axes(self, name: str | None) -> tuple[str, ...]:
        """Those of a logical axis that have several devices. One that cannot be cut or padded is replicated."""
        axes, moe = RULES[name] if name else (), self.architecture.moe
        if name == "hidden" and self.architecture.hidden % self.shape.fsdp:
            axes = ()
        if name == "experts" and self.shape.size(axes) > (moe.experts if moe else 0):
            axes = ("expert",)
        return tuple(axis for axis in axes if getattr(self.shape, axis) > 1)

    def parts(self, name: str) -> int:
        return self.shape.size(self.mesh_axes(name))

    def cut(self, axis: Axis) -> Cut:
        """Fewer KV heads than devices are each repeated. Another axis that does not divide is padded."""
        axes = self.mesh_axes(axis.name)
        parts, units = self.shape.size(axes), axis.size // axis.unit
        if axis.name == "kv_heads" and units < parts:
            return Cut(axes, axis.unit, tuple(part * units // parts * axis.unit for part in range(parts)))
        unit = math.gcd(axis.size, _WIDTH_MULTIPLE) if axis.name == "width" else axis.unit
        size = -(-axis.size // (parts * unit)) * unit
        return Cut(axes, size, tuple(range(0, parts * size, size)))

    def cuts(self, axes: Sequence[Axis]) -> list[Cut]:
        """Of one array. A mesh axis cuts only the first of its axes that asks for it."""
        cuts: list[Cut] = []
        for axis in axes:
            taken = {name for cut in cuts for name in cut.mesh_axes}.intersection(self.mesh_axes(axis.name))
            cuts.append(self.cut(axis._replace(name=None) if taken else axis))
        return cuts

    def whole_shape(self, axes: Sequence[Axis]) -> tuple[int, ...]:
        """Of an array with all devices' parts in turn, and so with their padding and repeats."""
        pairs = zip(axes, self.cuts(axes), strict=True)
        return tuple(axis.sections * cut.size * len(cut.starts) for axis, cut in pairs)

    def spec(self, axes: Sequence[Axis]) -> jax.P:
        return jax.P(*(cut.mesh_axes or None for cut in self.cuts(axes)))

    def plain_spec(self, axes: Sequence[Axis]) -> jax.P:
        """For an array that has the same shape on every mesh, so that an axis which does not divide is not cut."""
        pairs = zip(axes, self.cuts(axes), strict=True)
        return jax.P(
            *(cut.mesh_axes or None if cut.size * len(cut.starts) == axis.size else None for axis, cut in pairs)
        )

    def named_spec(self, *names: str | None) -> jax.P:
        return jax.P(*(self.mesh_axes(name) or None for name in names))

    @functools.cached_property
    def local(self) -> Architecture:
        """What one device computes."""
        whole, moe = self.architecture, self.architecture.moe

        def size(name: str, size: int) -> int:
            return self.cut(Axis(name, size)).size

        layers = tuple(
            dataclasses.replace(x, mixer=x.mixer.part(size), mlp_width=x.mlp_width and size("width", x.mlp_width))
            for x in whole.layers
        )
        if moe:
            own = size("experts", moe.experts)
            moe = dataclasses.replace(moe, experts=own, top_k=min(moe.top_k, own), width=size("width", moe.width))
        return dataclasses.replace(whole, layers=layers, moe=moe)

    @property
    def expert_places(self) -> np.ndarray:
        """[L, E] as in `Placement`. Place p is on part `p // local.moe.experts` of the logical axis `experts`."""
        assert self.architecture.moe is not None
        parts, experts = self.parts("experts"), self.architecture.moe.experts
        places = np.tile(contiguous_places(experts, parts), (len(self.architecture.expert_layers), 1))
        if self.placement:  # It has no row for a drafting layer.
            places[: len(self.placement)] = self.placement
        return places

    @property
    def placed_experts(self) -> np.ndarray:
        """[L, places] the inverse of `expert_places`, with E for a place that holds none."""
        assert self.local.moe is not None
        places = self.expert_places
        experts = np.full((len(places), self.parts("experts") * self.local.moe.experts), places.shape[1], np.int32)
        np.put_along_axis(experts, places, np.arange(places.shape[1]), 1)
        return experts

    def sources(self, axis: Axis, cut: Cut) -> np.ndarray:
        """For each item of the parts in turn, its index in the axis with no mesh; one past the end for padding."""
        within = np.add.outer(cut.starts, np.arange(cut.size))[:, None]
        indices = within + axis.size * np.arange(axis.sections)[:, None]
        return np.where(within < axis.size, indices, axis.size * axis.sections).ravel()

    def run(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """`function` on every device, over its own parts."""
        if self.shape.devices == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    # The methods below are for a function under `run`.

    def index(self, name: str) -> Any:
        """This device's part of a logical axis."""
        return lax.axis_index(axes) if (axes := self.mesh_axes(name)) else 0

    def sum[T](self, values: T, name: str) -> T:
        return lax.psum(values, axes) if (axes := self.mesh_axes(name)) else values

    def sum_copies(self, values: jax.Array, spec: jax.P) -> jax.Array:
        """Over the devices that hold the same part of an array which is cut as in `spec`."""
        axes = tuple(axis for axis in self.mesh_axes("pager") if axis not in jax.tree.leaves(tuple(spec)))
        return lax.psum(values, axes) if axes else values

    def join[T](self, values: T, name: str, axis: int = 0) -> T:
        """The parts of a logical axis, end to end."""
        return lax.all_gather(values, axes, axis=axis, tiled=True) if (axes := self.mesh_axes(name)) else values

    def own_columns(self, values: jax.Array, axis: Axis) -> jax.Array:
        """This device's part of the last axis of `values`, unless that is one which is gathered before use."""
        cut = self.cut(axis)
        if axis.name is None or cut.mesh_axes != ("tensor",):
            return values
        padded = jnp.pad(values, ((0, 0), (0, cut.starts[-1] + cut.size - axis.size)))
        return lax.dynamic_slice_in_dim(padded, jnp.array(cut.starts)[self.index(axis.name)], cut.size, 1)

    def gathered(self, values: jax.Array, axes: Sequence[Axis]) -> jax.Array:
        """`values`, whose last axes are `axes`, with the whole of its hidden axis."""
        for place, (axis, cut) in enumerate(zip(axes, self.cuts(axes), strict=True), values.ndim - len(axes)):
            if axis.name == "hidden" and cut.mesh_axes:
                # A GPU gathers along the slowest axis. Its compiler would transpose the whole stack of layers for that.
                values = self.join(row_major(values), "hidden", place)
        return values


def contiguous_places(experts: int, parts: int) -> np.ndarray:
    """[E] with neighbours together, and counts on the parts that differ by at most one."""
    most = -(-experts // parts)
    shares = np.array_split(np.arange(experts), parts)
    return np.concatenate([part * most + np.arange(len(share)) for part, share in enumerate(shares)]).astype(np.int32)
