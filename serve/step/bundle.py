"""A tree of small arrays as one, since each transfer to or from a GPU takes the host tens of microseconds."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """Of booleans and 32-bit numbers. Where the ranks' parts of each array lie in turn, a rank has a row of `words`."""

    words: Any  # int32 [ranks, n], on the host or on the devices.
    structure: Any = dataclasses.field(metadata={"static": True})
    parts: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})  # A rank's.

    @classmethod
    def of(cls, tree: Any, ranks: int = 1) -> "Bundle":
        arrays, structure = jax.tree.flatten(tree)
        rows = [(x.astype(np.int32) if x.dtype == np.bool_ else x.view(np.int32)).reshape(ranks, -1) for x in arrays]
        parts = tuple(((len(x) // ranks, *x.shape[1:]) if x.ndim else (), x.dtype) for x in arrays)
        return cls((np if isinstance(rows[0], np.ndarray) else jnp).concatenate(rows, 1), structure, parts)

    def opened(self) -> Any:
        """The tree, with the parts of the ranks that `words` has."""
        arrays, end = [], 0
        for shape, dtype in self.parts:
            own = self.words[:, end : (end := end + math.prod(shape))]
            own = own.astype(bool) if dtype == np.bool_ else own.view(dtype)
            arrays.append(own.reshape((len(own) * shape[0], *shape[1:]) if shape else ()))
        return self.structure.unflatten(arrays)
