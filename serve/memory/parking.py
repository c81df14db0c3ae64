"""Arrays that wait in host memory while the device's slots and KV cache are made anew."""

from typing import Any

import jax
import numpy as np


class Parked:
    """A copy of an array's parts that this process holds. The array itself is freed."""

    def __init__(self, array: jax.Array) -> None:
        self._shape, self._sharding = array.shape, array.sharding
        self._parts = [(shard.device, np.array(shard.data)) for shard in array.addressable_shards]
        array.delete()

    def restore(self) -> jax.Array:
        parts = [jax.device_put(values, device) for device, values in self._parts]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, parts)


def park(tree: Any) -> Any:
    return jax.tree.map(Parked, tree)


def restore(tree: Any) -> Any:
    return jax.tree.map(lambda parked: parked.restore(), tree)
