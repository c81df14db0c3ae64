"""One optimiser step, and evaluation, as pure functions. Compile them with `COMPILER_OPTIONS`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ..kernels.backend import COMPILER_OPTIONS, Backend
from ..models.decoder import Decoder
from ..paging.streaming import ExpertStream
from .data import Batch
from .factors import Stacked
from .forward import forward
from .lora import with_lora
from .loss import token_losses
from .settings import LoraSettings, Recipe


class Frozen(NamedTuple):
    decoder: Decoder
    stream: ExpertStream | None


class State(NamedTuple):
    """What a step changes. Donate it."""

    step: jax.Array  # Steps done.
    factors: Stacked
    mean: Stacked  # Adam's moments.
    square: Stacked


class Metrics(NamedTuple):
    loss: jax.Array  # Cross-entropy for each target token.
    router_loss: jax.Array  # Before its weight. It is K when the experts are evenly used.
    grad_norm: jax.Array  # Before clipping.
    finite: jax.Array  # Whether these and the new factors are.


def learning_rate(recipe: Recipe, step: int) -> float:
    """For the step after `step`. No step is wasted on a rate of zero."""
    warmup, peak = recipe.warmup, recipe.learning_rate
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    decay: dict[str, Any] = {
        "cosine": optax.cosine_decay_schedule(peak, recipe.steps - warmup),
        "linear": optax.linear_schedule(peak, 0, recipe.steps - warmup),
        "constant": optax.constant_schedule(peak),
    }
    return float(decay[recipe.schedule](step - warmup))


def _losses(
    factors: Stacked, frozen: Frozen, batch: Batch, row_keys: jax.Array | None, lora: LoraSettings, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    """Weighted losses [rows, length], and the balance loss times the count of real tokens."""
    decoder = with_lora(frozen.decoder, factors, lora, row_keys)
    hidden, imbalance = forward(decoder, frozen.stream, batch, backend)
    losses = token_losses(hidden, frozen.decoder, batch.targets.reshape(-1), batch.weights.reshape(-1) > 0, backend)
    return losses.reshape(batch.weights.shape) * batch.weights, imbalance


def gradients(
    factors: Stacked, frozen: Frozen, batch: Batch, step: jax.Array, recipe: Recipe, backend: Backend
) -> tuple[Stacked, tuple[jax.Array, jax.Array]]:
    """Also the two losses. Each is a mean over the whole batch, however that is split."""
    targets, tokens = jnp.maximum(batch.weights.sum(), 1), jnp.maximum((batch.segment_ids != 0).sum(), 1)
    row_keys = jax.random.split(jax.random.fold_in(jax.random.key(recipe.seed), step), len(batch.tokens))

    @partial(jax.grad, has_aux=True)
    def of_part(factors: Stacked, part: tuple[Batch, jax.Array]) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        losses, imbalance = _losses(factors, frozen, *part, recipe.lora, backend)
        loss, imbalance = losses.sum() / targets, imbalance / tokens
        return loss + recipe.router_loss * imbalance if recipe.router_loss else loss, (loss, imbalance)

    rows = recipe.micro_rows(batch.tokens.shape[1])
    if rows == len(batch.tokens):
        return of_part(factors, (batch, row_keys))
    zeros = jax.tree.map(jnp.zeros_like, (factors, (0.0, 0.0)))
    parts = jax.tree.map(lambda array: array.reshape(-1, rows, *array.shape[1:]), (batch, row_keys))
    return lax.scan(lambda sums, part: (jax.tree.map(jnp.add, sums, of_part(factors, part)), None), zeros, parts)[0]


@jax.jit(static_argnames=("recipe", "backend"), donate_argnames="state", compiler_options=COMPILER_OPTIONS)
def train_step(
    state: State, frozen: Frozen, batch: Batch, rate: float, recipe: Recipe, backend: Backend
) -> tuple[State, Metrics]:
    grads: Any
    grads, (loss, router_loss) = gradients(state.factors, frozen, batch, state.step, recipe, backend)
    grad_norm = optax.tree.norm(grads)
    if recipe.max_grad_norm:
        grads = optax.tree.scale(jnp.minimum(1, recipe.max_grad_norm / grad_norm), grads)
    adamw = optax.adamw(rate, weight_decay=recipe.weight_decay)
    moments = optax.tree.set(adamw.init(grads), count=state.step, mu=state.mean, nu=state.square)
    updates, moments = adamw.update(grads, moments, state.factors)
    factors: Any = optax.apply_updates(state.factors, updates)
    finite = jnp.isfinite(loss + grad_norm + optax.tree.norm(factors))
    state = State(state.step + 1, factors, optax.tree.get(moments, "mu"), optax.tree.get(moments, "nu"))
    return state, Metrics(loss, router_loss, grad_norm, finite)


@jax.jit(static_argnames=("lora", "backend"), compiler_options=COMPILER_OPTIONS)
def evaluate(factors: Stacked, frozen: Frozen, batch: Batch, lora: LoraSettings, backend: Backend) -> jax.Array:
    """Weighted losses [rows, length], with no dropout."""
    return _losses(factors, frozen, batch, None, lora, backend)[0]
