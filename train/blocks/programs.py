"""Every program of a run of blocks, lowered for a model that may be only described."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ...kernels.backend import COMPILER_OPTIONS
from ...kernels.numerics import from_storage
from ...models.model import Model
from ...models.parallel.spreading import cut_by
from ..frozen import freeze
from ..optimiser import Optimised, adamw_step
from ..rows import describe_batch, describe_input
from ..settings import Recipe
from . import moving, passes
from .units import Kind, Weights


class UnitPrograms[P](NamedTuple):
    take: P  # As in `moving`.
    begin: P  # From what that gave, the `Optimised` of a new turn.
    learn: P  # As in `passes`, with the gradients in a `Gradients`.
    add: P  # Two of those.
    update: P  # The next `Optimised`, and whether its weights are finite.
    place: P  # As in `moving`.


class Gradients(NamedTuple):
    values: Weights
    square: Any  # The sum of their squares.

    @classmethod
    def of(cls, values: Weights) -> "Gradients":
        return cls(values, optax.tree.norm(values, squared=True))


class Lowering:
    def __init__(self, model: Model, recipe: Recipe, length: int) -> None:
        self._model, self._recipe, self._frozen = model, recipe, freeze(model, described=True)
        self._scalar, layout = partial(describe_input, model), model.layout
        rows = model.mesh.ranks * recipe.micro_rows(length, model.mesh.ranks)
        reference = self._scalar(np.float32, rows, length) if recipe.goal.uses_reference else None
        self._rows = passes.Rows(describe_batch(model, rows, length), reference, self._scalar(np.float32, 2))
        self._whole = model.memories.device
        self._own = cut_by(self._whole, layout.named_spec("pager"))
        descent = passes.Descent._make([cut_by(self._whole, layout.named_spec(None, "pager")), self._own])
        given = self._frozen, self._rows, self._scalar(np.int32)
        self.descend = self._lower(partial(passes.descend, recipe), given, (self._whole, descent, self._own))

    def unit(self, kind: Kind) -> UnitPrograms[jax.stages.Lowered]:
        model, recipe, whole, lower = self._model, self._recipe, self._whole, self._lower
        number, real = self._scalar(np.int32), self._scalar(np.float32)
        weights = kind.describe(model.layout, whole)
        state, grads = Optimised(*[weights] * 3), Gradients(weights, real)
        held = {path: parameter.get_value() for path, parameter in kind.parameters(self._frozen.decoder).items()}

        def begin(stored: Weights) -> Optimised:
            wide = jax.tree.map(lambda x: from_storage(x).astype(jnp.float32), stored)
            return Optimised(wide, optax.tree.zeros_like(wide), optax.tree.zeros_like(wide))

        def learn(*given: Any) -> tuple[Gradients, jax.Array]:
            values, d_in = passes.learn(kind, recipe, *given)
            return Gradients.of(values), d_in

        def add(first: Weights, second: Weights) -> Gradients:
            return Gradients.of(optax.tree.add(first, second))

        def update(state: Optimised, grads: Weights, norm: Any, count: Any, rate: Any) -> tuple[Optimised, jax.Array]:
            decayed = {path: weight.is_matrix for path, weight in kind.weights.items()}
            state = adamw_step(state, grads, norm, count, rate, recipe, decayed)
            return state, jnp.isfinite(optax.tree.sum(state.weights))

        take = lower(partial(moving.take, kind), (self._frozen, number), _shardings(weights))
        descended = _described(self.descend)[1:]
        place = partial(moving.place, kind, model, self._frozen.stream)
        return UnitPrograms(
            take,
            lower(begin, [_described(take)], _shardings(state)),
            lower(learn, (self._frozen, self._rows, *descended, number), (_shardings(grads), self._own)),
            lower(add, (weights, weights), _shardings(grads), donated=True),
            lower(update, (state, weights, real, number, real), (_shardings(state), whole), donated=True),
            lower(place, (held, weights, number, self._scalar(np.uint32)), (_shardings(held), self._own), donated=True),
        )

    def _lower(self, function: Callable[..., Any], given: Any, shardings: Any, donated: bool = False) -> Any:
        """The first argument may be `donated`. Unused ones are kept, so that a compiler's report counts them."""
        # A GPU would add up the gradients of an embedding's row in any order, and a resumed run would differ.
        ordered = {"xla_gpu_exclude_nondeterministic_ops": True} if self._model.backend.platform == "gpu" else {}
        options: Any = {"donate_argnums": (0,) * donated, "compiler_options": COMPILER_OPTIONS | ordered}
        return jax.jit(function, out_shardings=shardings, keep_unused=True, **options).lower(*given)


def _shardings(described: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, described)


def _described(lowered: jax.stages.Lowered) -> Any:
    """Its results, as another program's arguments."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), lowered.out_info)
