"""Arrays that span a mesh: describing them, and making them from what this process holds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils, multihost_utils

from ...paging.pools.buffers import Memories
from ..architecture import Axis
from .layout import Layout
from .mesh import AXES, MeshShape


def memories_on(shape: MeshShape, devices: Sequence[Any] | None, like: Memories | None = None) -> Memories:
    """On the first of `devices`, or on none for a plan. `like` gives the classes of an absent device's shardings."""
    sizes = [getattr(shape, axis) for axis in AXES]
    if devices is None:
        mesh = jax.sharding.AbstractMesh(tuple(sizes), AXES)
    elif shape.devices == 1:
        return like or Memories.of(devices[0])
    elif shape.devices == len(devices) and devices[0].platform == "tpu":  # Neighbours in the mesh are then linked.
        mesh = jax.sharding.Mesh(mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), AXES)
    else:
        ordered = sorted(devices, key=lambda device: device.process_index)[: shape.devices]
        mesh = jax.sharding.Mesh(np.array(ordered).reshape(sizes), AXES)
    host: Any = jax.NamedSharding if like is None else type(like.host)
    return Memories(jax.NamedSharding(mesh, jax.P()), host(mesh, jax.P(), memory_kind="pinned_host"))


def cut_by(sharding: Any, spec: jax.P) -> Any:
    """The sharding of an array in the same memory as `sharding`."""
    if sharding is None or not any(spec):
        return sharding
    on_host = {"memory_kind": "pinned_host"} if sharding.memory_kind == "pinned_host" else {}
    return type(sharding)(sharding.mesh, spec, **on_host)


def describe_spread[T](layout: Layout, local: T, *names: str | None) -> T:
    """The whole arrays of which each device holds the described `local`, along the logical axes `names`."""

    def whole(part: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        parts = [layout.parts(name) if name else 1 for name in names]
        shape = (*np.multiply(part.shape[: len(names)], parts).tolist(), *part.shape[len(names) :])
        return jax.ShapeDtypeStruct(shape, part.dtype, sharding=cut_by(part.sharding, layout.named_spec(*names)))

    return jax.tree.map(whole, local)


def device_bytes(tree: Any, shape: MeshShape, specs: Any) -> int:
    """What one device holds of arrays that are cut as in `specs`, which has a `P` for each."""
    cut = (shape.size(jax.tree.leaves(tuple(spec))) for spec in jax.tree.leaves(specs))
    sizes = (math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(tree))
    return sum(size // parts for size, parts in zip(sizes, cut, strict=True))


def own_devices(memories: Memories) -> list[Any]:
    """This process's devices, in the order of the mesh."""
    mesh: Any = memories.mesh
    return [device for device in mesh.devices.flat if device.process_index == jax.process_index()]


def part_on(layout: Layout, device: Any, mesh_axes: Sequence[str]) -> int:
    """Which part `device` holds of an axis that is cut along `mesh_axes`."""
    part = 0
    for axis in mesh_axes:
        part = part * getattr(layout.shape, axis) + np.argwhere(layout.mesh.devices == device)[0, AXES.index(axis)]
    return int(part)


def from_parts(whole: Any, make: Callable[[Any, jax.ShapeDtypeStruct], jax.Array]) -> jax.Array:
    """The described array `whole`. `make` is called with each of this process's devices, and its part described."""
    sharding = whole.sharding
    if sharding.mesh.size == 1:
        return make(next(iter(sharding.device_set)), whole)
    parts = []
    for device in own_devices(Memories(sharding, sharding)):
        memories = Memories.of(device)
        memory = memories.host if sharding.memory_kind == "pinned_host" else memories.device
        spec = jax.ShapeDtypeStruct(sharding.shard_shape(whole.shape), whole.dtype, sharding=memory)
        parts.append(make(device, spec).addressable_data(0))
    return jax.make_array_from_single_device_arrays(whole.shape, sharding, parts)


def put(values: np.ndarray, sharding: Any) -> jax.Array:
    """`device_put` of values that every process has, without the exchange by which JAX would check that."""
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def fetch(array: jax.Array) -> np.ndarray:
    """The whole of an array, on the host. If processes hold different parts of it, all must call this."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def spread(layout: Layout, values: Any, axes: Sequence[Axis], layers: Any) -> Any:
    """[layers, *axes] as it is with no mesh, padded, repeated and placed like a weight. It may be NumPy's or traced."""
    return _rearranged(layout, values, axes, layers, lambda sources, axis: sources)


def unspread(layout: Layout, values: Any, axes: Sequence[Axis], layers: Any) -> Any:
    """What `spread` was given."""

    def places(sources: np.ndarray, axis: Axis) -> np.ndarray:
        return np.stack([np.unique(row, return_index=True)[1][: axis.size * axis.sections] for row in sources])

    return _rearranged(layout, values, axes, layers, places)


def _rearranged(
    layout: Layout, values: Any, axes: Sequence[Axis], layers: Any, taken: Callable[[np.ndarray, Axis], np.ndarray]
) -> Any:
    module: Any = np if isinstance(values, np.ndarray) else jnp
    for place, (axis, cut) in enumerate(zip(axes, layout.cuts(axes), strict=True), 1):
        sources = taken(layout.placed_experts if axis.name == "experts" else layout.sources(axis, cut)[None], axis)
        if sources.shape[1] != values.shape[place] or (sources != np.arange(sources.shape[1])).any():
            if axis.name == "experts":
                among = module.searchsorted(np.array(layout.architecture.expert_layers), module.asarray(layers))
                sources = module.asarray(sources)[among]
            padded = module.pad(values, [(0, index == place) for index in range(values.ndim)])
            others = tuple(index for index in range(1, values.ndim) if index != place)
            values = module.take_along_axis(padded, module.expand_dims(sources, others), place)
    return values
