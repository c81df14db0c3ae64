"""AdamW, and its rate at each step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .settings import Recipe


class Optimised(NamedTuple):
    """Three float32 trees of one shape."""

    weights: Any
    mean: Any  # Adam's moments.
    square: Any


def learning_rate(recipe: Recipe, step: int) -> float:
    """For the step after `step`. No step is wasted on a rate of zero."""
    import optax  # It takes a second, which planning need not wait for.

    warmup, peak = recipe.warmup, recipe.learning_rate
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    decay: dict[str, Any] = {
        "cosine": optax.cosine_decay_schedule(peak, recipe.steps - warmup),
        "linear": optax.linear_schedule(peak, 0, recipe.steps - warmup),
        "constant": optax.constant_schedule(peak),
    }
    return float(decay[recipe.schedule](step - warmup))


def adamw_step(
    state: Optimised, grads: Any, norm: jax.Array, count: jax.Array, rate: Any, recipe: Recipe, decayed: Any = None
) -> Optimised:
    """After `count` others. `norm` is that of all the step's gradients, and `decayed` a tree of which arrays decay."""
    import optax

    if recipe.max_grad_norm:
        grads = optax.tree.scale(jnp.minimum(1, recipe.max_grad_norm / norm), grads)
    adamw = optax.adamw(rate, weight_decay=recipe.weight_decay, mask=decayed)
    moments = optax.tree.set(adamw.init(grads), count=count, mu=state.mean, nu=state.square)
    updates, moments = adamw.update(grads, moments, state.weights)
    return Optimised(optax.apply_updates(state.weights, updates), *(optax.tree.get(moments, x) for x in ("mu", "nu")))
