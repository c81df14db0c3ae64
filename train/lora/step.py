"""One optimiser step, and evaluation, as pure functions. Compile them with `COMPILER_OPTIONS`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ...kernels.backend import COMPILER_OPTIONS, Backend
from ...models.parallel.layout import Layout
from ...models.parallel.spreading import spread
from ..data import TrainingBatch
from ..forward import forward
from ..frozen import Frozen
from ..loss import token_losses
from ..optimiser import Optimised, adamw_step
from ..rows import count_units, for_ranks
from ..settings import LoraSettings, Recipe
from ..tuner import StepMetrics
from .factors import Stacked, map_factors, stored_specs
from .modules import with_lora


class State(NamedTuple):
    """What a step changes. Donate it."""

    step: jax.Array  # Steps done.
    factors: Stacked
    mean: Stacked  # Adam's moments.
    square: Stacked


def _losses(
    factors: Stacked | None,
    frozen: Frozen,
    batch: TrainingBatch,
    row_keys: jax.Array | None,
    lora: LoraSettings,
    backend: Backend,
    paired: bool,
) -> tuple[jax.Array, jax.Array]:
    """Weighted losses [rows, length], and the balance loss times the count of real tokens."""
    decoder = with_lora(frozen.decoder, factors, lora, row_keys)
    hidden, imbalance = forward(decoder, frozen.stream, batch, backend, paired)
    targets, wanted = batch.targets.reshape(-1), batch.weights.reshape(-1) > 0
    losses = token_losses(decoder.layout, hidden, frozen.decoder, targets, wanted, backend)
    return losses.reshape(batch.weights.shape) * batch.weights, imbalance


def _spread(factors: Stacked, layout: Layout, lora: LoraSettings) -> Stacked:
    return map_factors(
        lambda layers, axes, values: spread(layout, values, axes, layers), layout.architecture, lora, factors
    )


def _specs(frozen: Frozen, lora: LoraSettings) -> tuple[Stacked, Any, jax.P]:
    """Of the `_spread` factors, of `frozen`, and of anything with a leading axis over the batch's rows."""
    layout = frozen.decoder.layout
    factors = map_factors(lambda _, axes: jax.P(None, *layout.spec(axes)), layout.architecture, lora)
    return factors, frozen.specs, layout.named_spec("tokens")


def gradients(
    factors: Stacked, frozen: Frozen, batch: TrainingBatch, step: jax.Array, recipe: Recipe, backend: Backend
) -> tuple[Stacked, tuple[dict[str, jax.Array], jax.Array]]:
    """Also the objective's figures and the balance loss: means over the whole batch, however that is split."""
    layout, rows = frozen.decoder.layout, recipe.micro_rows(batch.tokens.shape[1], frozen.decoder.layout.shape.ranks)
    objective = recipe.goal
    losses_of = partial(_losses, lora=recipe.lora, backend=backend, paired=objective.sides == 2)
    counts = count_units(objective, batch)
    row_keys = jax.random.split(jax.random.fold_in(jax.random.key(recipe.seed), step), len(batch.tokens))
    factor_specs, frozen_specs, row_spec = _specs(frozen, recipe.lora)

    def on_device(factors: Stacked, frozen: Frozen, own: tuple[TrainingBatch, jax.Array], counts: Any) -> Any:
        # What is differentiated is the sum over all devices, of which those along `tensor` have the same losses.
        @partial(jax.grad, has_aux=True)
        def of_rows(factors: Stacked, batch: TrainingBatch, keys: jax.Array, reference: Any) -> tuple[jax.Array, Any]:
            losses, imbalance = losses_of(factors, frozen, batch, jax.random.wrap_key_data(keys))
            figures = {name: x.sum() / counts[0] for name, x in objective.figures(losses, reference, batch).items()}
            loss, imbalance = figures["loss"], imbalance / counts[1]
            total = loss + recipe.router_loss * imbalance if recipe.router_loss else loss
            return total / layout.shape.tensor, (figures, imbalance)

        def of_part(factors: Stacked, part: tuple[TrainingBatch, jax.Array]) -> Any:
            reference = None
            if objective.uses_reference:  # The barrier keeps its buffers from living beside those of the trained pass.
                reference = losses_of(None, frozen, part[0], None)[0]
                part, reference = lax.optimization_barrier((part, reference))
            return of_rows(factors, *part, reference)

        def accumulate(sums: Any, part: tuple[TrainingBatch, jax.Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, of_part(factors, part)), None

        if rows == len(own[1]):
            grads, losses = of_part(factors, own)
        else:
            parts = jax.tree.map(lambda array: array.reshape(-1, rows, *array.shape[1:]), own)
            zeros = jax.tree.map(jnp.zeros_like, (factors, (dict.fromkeys(objective.names, 0.0), 0.0)))
            (grads, losses), _ = lax.scan(accumulate, zeros, parts)
        return jax.tree.map(layout.sum_copies, grads, factor_specs), layout.sum(losses, "tokens")

    run = layout.run(on_device, (factor_specs, frozen_specs, row_spec, jax.P()), (factor_specs, jax.P()))
    spread, pull_back = jax.vjp(partial(_spread, layout=layout, lora=recipe.lora), factors)
    grads, losses = run(spread, frozen, for_ranks((batch, jax.random.key_data(row_keys)), layout), counts)
    return pull_back(grads)[0], losses


@jax.jit(static_argnames=("recipe", "backend"), donate_argnames="state", compiler_options=COMPILER_OPTIONS)
def train_step(
    state: State, frozen: Frozen, batch: TrainingBatch, rate: float, recipe: Recipe, backend: Backend
) -> tuple[State, StepMetrics]:
    grads: Any
    grads, (figures, router_loss) = gradients(state.factors, frozen, batch, state.step, recipe, backend)
    loss, grad_norm = figures.pop("loss"), optax.tree.norm(grads)
    before = Optimised(state.factors, state.mean, state.square)
    kept, layout = adamw_step(before, grads, grad_norm, state.step, rate, recipe), frozen.decoder.layout
    finite = jnp.isfinite(loss + grad_norm + optax.tree.norm(kept.weights))
    if layout.shape.devices > 1:  # The next step takes them as this one did.
        shardings = jax.tree.map(partial(jax.NamedSharding, layout.mesh), stored_specs(layout, recipe.lora))
        kept = lax.with_sharding_constraint(kept, Optimised(*[shardings] * 3))
    return State(state.step + 1, *kept), StepMetrics(loss, router_loss, grad_norm, finite, figures)


@jax.jit(static_argnames=("lora", "backend", "paired"), compiler_options=COMPILER_OPTIONS)
def evaluate(
    factors: Stacked, frozen: Frozen, batch: TrainingBatch, lora: LoraSettings, backend: Backend, paired: bool = False
) -> jax.Array:
    """Weighted losses [rows, length], with no dropout."""
    layout = frozen.decoder.layout

    def on_device(factors: Stacked, frozen: Frozen, batch: TrainingBatch) -> jax.Array:
        return layout.join(_losses(factors, frozen, batch, None, lora, backend, paired)[0], "tokens")

    run = layout.run(on_device, _specs(frozen, lora), jax.P())
    return run(_spread(factors, layout, lora), frozen, for_ranks(batch, layout))[: len(batch.tokens)]
