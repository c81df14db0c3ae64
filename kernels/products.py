"""The product of blocks of rows with their slots' matrices, from which the Pallas back ends build several ops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax

from .formats import Weights
from .formats.coded import Coded
from .formats.packed.layout import Packed
from .work import Work

GATE, UP, DOWN = range(3)


class Term(NamedTuple):
    """Rows [B, M, depth], and which of its slot's matrices each block is multiplied by."""

    rows: jax.Array
    matrices: tuple[int, ...]
    # If given, `rows` is [N, depth] instead, and this [B, M] picks from it. N stands for zeros, which are not read.
    picks: jax.Array | None = None


class BlockMatmul(Protocol):
    def __call__(
        self,
        name: str,
        terms: Sequence[Term],
        weights: Weights,
        work: Work,
        outs: Sequence[jax.Array] | Sequence[jax.ShapeDtypeStruct],
        *,
        transposed: bool,
        extras: Sequence[jax.Array] = (),
        finish: Callable[..., Sequence[jax.Array]] = ...,
    ) -> list[jax.Array]:
        """Sets each block of `outs` that `work` lists to `finish(*products, *extras)`, taken elementwise in float32.

        Product i is the sum over the terms of their rows times their matrix i. It is summed in a fixed order, so its
        bits do not depend on the rest of the work.

        Args:
          name: Of the kernel.
          terms: All of one shape and kind. Several matrices in a term need `transposed`.
          weights: [S, matrices, depth, columns].
          work: The blocks, and their slots.
          outs: Each [B, M, columns]. Arrays are updated in place; shapes give new arrays, unwritten in other blocks.
          transposed: Whether `weights` is [S, matrices, columns, depth] instead.
          extras: Each [B, M, columns].
          finish: Returns one value for each of `outs`. By default they are the products.
        """
        ...


def sums_inputs(weights: Weights | Packed, term: Term, transposed: bool) -> bool:
    """Whether the matrices are coded, and the product sums over their inputs. A gradient's sums over their outputs."""
    return isinstance(weights, Coded) and transposed != (term.matrices[0] == DOWN)
