"""A dense matrix as the `linear` op takes it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..formats.coded import CodedMatrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """Matrix `index` of a stack. A kernel reads it where it lies, since a slice of the stack would be a copy."""

    stack: jax.Array  # [L, outputs, inputs] in the storage type, or the words [L, rows, columns] of coded matrices.
    index: Any = 0
    # Layers may differ in their encoding, as in a GGUF file. This one's is `coded[choice]`; a plain one has none.
    coded: tuple[CodedMatrix, ...] = dataclasses.field(default=(), metadata={"static": True})
    choice: Any = 0

    @property
    def outputs(self) -> int:
        return self.coded[0].outputs if self.coded else self.stack.shape[1]

    @property
    def inputs(self) -> int:
        return self.coded[0].inputs if self.coded else self.stack.shape[2]

    def in_its_encoding[R](self, compute: Callable[[CodedMatrix], R]) -> R:
        kinds = list(dict.fromkeys(self.coded))
        if len(kinds) == 1:
            return compute(kinds[0])
        branch = jnp.array([kinds.index(kind) for kind in self.coded])[self.choice]
        return lax.switch(branch, [partial(compute, kind) for kind in kinds])
