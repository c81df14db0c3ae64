"""Runs training steps on a tiny model, with no data file and no run folder."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pagedmoe.train.data import TrainingBatch
from pagedmoe.train.experts import Pair
from pagedmoe.train.frozen import freeze
from pagedmoe.train.lora.factors import describe_factors, stack, unstack
from pagedmoe.train.lora.step import State, evaluate, train_step
from pagedmoe.train.settings import LoraSettings, Recipe
from support import tiny_training as recorded

RECIPE = Recipe(
    steps=recorded.STEPS,
    lora=LoraSettings(None, recorded.RANK, recorded.EXPERT_RANK, recorded.ALPHA),
    batch_size=len(recorded.ROWS),
    weight_decay=recorded.WEIGHT_DECAY,
    max_grad_norm=recorded.MAX_GRAD_NORM,
    router_loss=recorded.ROUTER_LOSS,
)


def packed(rows=recorded.ROWS, length=recorded.LENGTH):
    batch = TrainingBatch(
        *(np.zeros((len(rows), length), "f4" if name == "weights" else "i4") for name in TrainingBatch._fields)
    )
    for row, examples in enumerate(rows):
        end = 0
        for segment, (tokens, targets) in enumerate(examples, 1):
            start, end = end, end + len(tokens)
            batch.tokens[row, start:end], batch.targets[row, start : end - 1] = tokens, tokens[1:]
            batch.weights[row, end - 1 - targets : end - 1] = 1
            batch.segment_ids[row, start:end], batch.positions[row, start:end] = segment, range(len(tokens))
    return batch


class Training:
    """LoRA on every matrix unless `lora_targets` is given, from seeded factors. `changes` are to `RECIPE`."""

    def __init__(self, model, lora_targets=None, lora_dropout=0.0, **changes):
        self.model, self.architecture = model, model.architecture
        every = ["attention", *["mlp"] * any(layer.mlp_width for layer in self.architecture.layers)]
        every += ["experts", "router"] * bool(self.architecture.moe)
        lora = dataclasses.replace(RECIPE.lora, lora_targets=tuple(lora_targets or every), lora_dropout=lora_dropout)
        self.recipe = dataclasses.replace(RECIPE, lora=lora, **changes)
        self.frozen = freeze(model)
        self.first = {
            key: Pair(*recorded.seeded_factors(*key, *target.shapes(rank)))
            for key, (target, rank, _) in lora.all_adapted(self.architecture).items()
        }
        self.restart()

    def restart(self, factors=None):
        device, zeros = self.model.memories.device, jax.tree.map(np.zeros_like, self.first)
        described = describe_factors(self.architecture, self.recipe.lora, device, self.model.layout)
        arrays = (stack(each, self.architecture, described) for each in (factors or self.first, zeros, zeros))
        self.state = State(jax.device_put(jnp.int32(0), device), *arrays)

    def step(self, batch=None):
        arguments = self.frozen, batch or packed(), recorded.LEARNING_RATE, self.recipe, self.model.backend
        self.state, metrics = train_step(self.state, *arguments)
        return jax.device_get(metrics)

    def gradients(self, batch=None):
        """Of a first step, by layer and target. They are read back from Adam's first moment, and unclipped."""
        assert self.state.step == 0
        scale = 10 * max(self.step(batch).grad_norm / recorded.MAX_GRAD_NORM, 1)
        return jax.tree.map(lambda mean: mean * scale, dict(unstack(self.state.mean, self.architecture)))

    def losses(self, batch):
        return np.asarray(evaluate(self.state.factors, self.frozen, batch, self.recipe.lora, self.model.backend))


def assert_gradients_close(actual, expected, tolerance=1e-4):
    """Each factor's, relative to its own largest element."""
    assert actual.keys() == expected.keys()
    for key in actual:
        for ours, theirs in zip(actual[key], expected[key], strict=True):
            assert np.abs(theirs).max() > 0, key
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(), err_msg=str(key))
