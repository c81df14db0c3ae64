"""A pass over some rows, as pure functions: `descend` to a block, and then `learn` each of its units.

Layers are chosen by traced numbers, so no program depends on the block.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...kernels.linear import linear
from ...kernels.linear.matrix import Dense
from ...kernels.numerics import from_storage, to_storage
from ...models.network.decoder import Stack
from ...models.network.layers import Context
from ...models.parallel.layout import Layout
from ...models.parallel.spreading import spread
from ..data import TrainingBatch
from ..forward import TrainingRuntime
from ..frozen import Frozen
from ..loss import CHUNK_TOKENS, cross_entropy, token_losses
from ..settings import Recipe
from .probes import attach, attach_to_ending, change, own_probes
from .units import EMBEDDING, HEAD, Kind, Weights


class Rows(NamedTuple):
    batch: TrainingBatch
    reference: Any  # [rows, length] the untuned model's losses, if the objective uses them.
    counts: Any  # float32 [2], from `count_units` for the whole step.


class Descent(NamedTuple):
    """Each device has its own."""

    inputs: jax.Array  # [layers + 1, T, residual] of every layer and the ending, in the storage type.
    d_losses: jax.Array  # [T] the cotangent of each token's loss.


class Outcome(NamedTuple):
    losses: jax.Array  # [rows, length] weighted.
    figures: dict[str, jax.Array]  # These rows' shares of the step's.
    router_loss: jax.Array


class _Pass:
    """On one device. What is differentiated is the sum over all, of which those along `tensor` have the same losses."""

    def __init__(self, frozen: Frozen, rows: Rows, recipe: Recipe) -> None:
        self.decoder, self.rows, self.recipe = frozen.decoder, rows, recipe
        self.layout, self.backend = self.decoder.layout, self.decoder.backend
        architecture, batch = self.layout.architecture, rows.batch
        self.runtime = TrainingRuntime.of(self.layout, frozen.stream, batch, self.backend, recipe.goal.sides == 2)
        self.context = Context.of(architecture, jnp.ravel(batch.tokens), jnp.ravel(batch.positions))
        self.balance_share = 1 / (rows.counts[1] * max(len(architecture.expert_layers), 1))

    def by_stack[R](self, number: jax.Array, compute: Callable[[Stack], R]) -> R:
        stacks = list(self.decoder.stacks())
        owners = {layer: index for index, stack in enumerate(stacks) for layer in stack.layers}
        return lax.switch(jnp.array([owners[x] for x in sorted(owners)])[number], [partial(compute, x) for x in stacks])

    def layer(self, stack: Stack, number: jax.Array, x: jax.Array, probes: Weights | None = None) -> tuple[Any, Any]:
        """Its output, and its share of the balance loss."""
        layer, site = self.decoder.layer(stack, number)
        if probes:
            attach(layer, probes)
        x, imbalance = layer(x, self.context, self.runtime, jnp.float32(0), site)
        return x, imbalance * self.balance_share

    def pull_back(self, stack: Stack, number: jax.Array, inputs: jax.Array, d_out: jax.Array, probes: Any) -> Any:
        """The cotangents of the layer's input and of the probes."""
        weight = self.recipe.router_loss / self.layout.shape.tensor

        def run(x: jax.Array, probes: Any) -> Any:
            out, imbalance = self.layer(stack, number, x, probes)
            return out, imbalance if weight else None

        return jax.vjp(run, from_storage(inputs[number]), probes)[1]((d_out, jnp.float32(weight) if weight else None))

    def loss(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, dict[str, jax.Array]]:
        """From the last layer's output: its cotangent, that of each token's loss, the weighted losses, the figures."""
        batch, decoder = self.rows.batch, self.decoder
        targets, weights = jnp.ravel(batch.targets), jnp.ravel(batch.weights)

        def objective(losses: jax.Array) -> Any:
            weighted = (losses * weights).reshape(batch.weights.shape)
            figures = self.recipe.goal.figures(weighted, self.rows.reference, batch)
            figures = {name: values.sum() / self.rows.counts[0] for name, values in figures.items()}
            return figures["loss"] / self.layout.shape.tensor, (weighted, figures)

        losses, pull_back = jax.vjp(
            lambda x: token_losses(self.layout, self._hidden(x, {}), decoder, targets, weights > 0, self.backend), x
        )
        d_losses, results = jax.grad(objective, has_aux=True)(losses)
        return pull_back(d_losses)[0], d_losses, *results

    def ends(self, kind: Kind, descent: Descent, d_first: jax.Array, probes: Weights) -> jax.Array:
        """A number that has the loss's gradient in the probes of the embedding, the head and the ending."""
        total = jnp.float32(0)
        if EMBEDDING in probes:
            first = self.decoder.first_input(jnp.ravel(self.rows.batch.tokens), Dense(probes[EMBEDDING][None]))
            total += (first * d_first).sum()
        if kind.gives_logits:
            hidden = self._hidden(from_storage(descent.inputs[-1]), probes)
            total += self._through_head(hidden, probes.get(HEAD, probes.get(EMBEDDING)), descent.d_losses)
        return total

    def _hidden(self, x: jax.Array, probes: Weights) -> jax.Array:
        attach_to_ending(ending := self.decoder.ending(), probes)
        return ending.hidden(ending.carried(x))

    def _through_head(self, hidden: jax.Array, probe: Any, d_losses: jax.Array) -> jax.Array:
        head, size = self.decoder.own_head(), min(CHUNK_TOKENS, len(hidden))

        def of_chunk(chunk: tuple[jax.Array, ...]) -> jax.Array:
            rows, targets, d_losses = chunk
            logits = self.decoder.scaled(linear(rows, head, self.backend) + change(probe, rows))
            return (
                logits * cross_entropy(self.layout, lax.stop_gradient(logits), targets)[1] * d_losses[:, None]
            ).sum()

        def chunked(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, -len(x) % size), *[(0, 0)] * (x.ndim - 1)]).reshape(-1, size, *x.shape[1:])

        tokens = hidden, jnp.ravel(self.rows.batch.targets), self.layout.sum(d_losses, "vocabulary")
        return lax.map(jax.checkpoint(of_chunk), tuple(map(chunked, tokens))).sum()


def _specs(layout: Layout) -> tuple[Any, Any, jax.P]:
    """Of `Rows`, a `Descent` and a cotangent."""
    rows, own = layout.named_spec("tokens"), layout.named_spec("pager")
    return Rows._make([rows, rows, jax.P()]), Descent._make([layout.named_spec(None, "pager"), own]), own


def descend(recipe: Recipe, frozen: Frozen, rows: Rows, passed: jax.Array) -> tuple[Outcome, Descent, jax.Array]:
    """The forward pass, and the backward one through the last `passed` layers. Also the cotangent that this leaves."""
    layout = frozen.decoder.layout
    layers, storage = len(layout.architecture.layers), frozen.decoder.backend.storage_dtype(frozen.decoder.dtype)

    def on_device(frozen: Frozen, rows: Rows, passed: jax.Array) -> Any:
        own = _Pass(frozen, rows, recipe)

        def forward(number: jax.Array, carry: tuple[jax.Array, jax.Array]) -> Any:
            inputs, so_far = carry
            x = from_storage(inputs[number])
            x, imbalance = own.by_stack(number, lambda stack: own.layer(stack, number, x))
            return lax.dynamic_update_index_in_dim(inputs, to_storage(x, storage), number + 1, 0), so_far + imbalance

        def backward(done: jax.Array, d_out: jax.Array) -> jax.Array:
            number = layers - 1 - done
            return own.by_stack(number, lambda stack: own.pull_back(stack, number, inputs, d_out, None)[0])

        first = to_storage(own.decoder.first_input(jnp.ravel(rows.batch.tokens)), storage)
        inputs = jnp.pad(first[None], [(0, layers), (0, 0), (0, 0)])
        inputs, imbalance = lax.fori_loop(0, layers, forward, (inputs, jnp.float32(0)))
        d_out, d_losses, losses, figures = own.loss(from_storage(inputs[-1]))
        outcome = Outcome(layout.join(losses, "tokens"), *layout.sum((figures, imbalance), "tokens"))
        return outcome, Descent(inputs, d_losses), lax.fori_loop(0, passed, backward, d_out)

    row_specs, *own = _specs(layout)
    return layout.run(on_device, (frozen.specs, row_specs, jax.P()), (jax.P(), *own))(frozen, rows, passed)


def learn(
    kind: Kind, recipe: Recipe, frozen: Frozen, rows: Rows, descent: Descent, d_out: jax.Array, number: jax.Array
) -> tuple[Weights, jax.Array]:
    """A unit's gradients, from the cotangent of its output. Also the cotangent for the unit below."""
    layout = frozen.decoder.layout
    specs = {path: layout.spec(weight.axes) for path, weight in kind.weights.items()}

    def on_device(frozen: Frozen, rows: Rows, descent: Descent, d_out: jax.Array, number: jax.Array) -> Any:
        own = _Pass(frozen, rows, recipe)
        gather = partial(jax.tree.map, lambda probe, weight: layout.gathered(probe, weight.axes))
        probes, scatter = jax.vjp(lambda probes: gather(probes, dict(kind.weights)), own_probes(kind, layout))
        if kind.stack is None:
            grads = jax.grad(partial(own.ends, kind, descent, d_out))(probes)
        else:
            d_out, grads = own.pull_back(list(own.decoder.stacks())[kind.stack], number, descent.inputs, d_out, probes)
        return jax.tree.map(layout.sum_copies, scatter(grads)[0], specs), d_out

    def spread_out(weights: Weights) -> Weights:
        return {path: spread(layout, x[None], kind.weights[path].axes, number[None])[0] for path, x in weights.items()}

    row_specs, descent_specs, own = _specs(layout)
    run = layout.run(on_device, (frozen.specs, row_specs, descent_specs, own, jax.P()), (specs, own))
    grads, d_out = run(frozen, rows, descent, d_out, number)
    zeros = {path: jnp.zeros(x.shape, np.float32) for path, x in kind.describe(layout).items()}
    return jax.vjp(spread_out, zeros)[1](grads)[0], d_out
