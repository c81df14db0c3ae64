"""Runs steps of `--tune=blocks` on a tiny model, with no data file, and compares them with PyTorch's."""

import dataclasses
import types

import jax
import numpy as np
from etils import epath

from pagedmoe.models.lora.run_folder import Record
from pagedmoe.models.tuned.files import WEIGHTS, unit_named, write_unit
from pagedmoe.models.tuned.source import overlaid
from pagedmoe.models.weights.source import open_model
from pagedmoe.train.blocks.tuner import BlockTuner
from pagedmoe.train.blocks.units import blocks_of
from pagedmoe.train.exporting.tuned import tuned_tensors
from pagedmoe.train.settings import LoraSettings
from support import tiny_training as recorded
from support.stepping import load
from support.tiny import FIXTURES, tiny_model, write_tiny_model
from support.training import RECIPE, packed

EXPECTED = dict(np.load(FIXTURES / "blocks.npz"))


def assert_matches_pytorch(folder, name, recipe=None, **options):
    Tuning(folder, name, recipe, **options).assert_matches_pytorch()


class Tuning:
    def __init__(self, folder, name, recipe=None, steps=None, **options):
        self.name, self.source = name, open_model(str(write_tiny_model(folder / "model", name)))
        own = {"tune": "blocks", "block_steps": recorded.BLOCK_STEPS, "lora": LoraSettings()}
        self.recipe = dataclasses.replace(RECIPE, **own | (recipe or {}))
        self.blocks = blocks_of(self.source.architecture, self.recipe.block_layers)
        self.steps, self.run = steps or (len(self.blocks) + 1) * self.recipe.block_steps, epath.Path(folder)
        job = {"recipe": self.recipe, "data_options": types.SimpleNamespace(max_length=recorded.LENGTH)}
        job |= {"folder": self.run, "first_step": 0, "last_step": self.steps, "saved": None, "checkpoint": None}
        model = load(self.source.folder, pack_experts=False, **options)
        self.tuner = BlockTuner(types.SimpleNamespace(**job), model)
        self.tuner.take(model)

    def gradients(self):
        """Of every weight, by unit."""
        each = (self.tuner.gradients(block, packed(), None)[0] for block in self.blocks)
        return {unit: jax.device_get(own.values) for grads in each for unit, own in grads.items()}

    def train(self):
        """A turn of every block, and another of the first. Returns each step's figures, and the units' files."""
        metrics = [self.tuner.step(step, packed(), np.float32(recorded.BLOCK_RATE))[:3] for step in range(self.steps)]
        return np.array(metrics), self.tuner.snapshot(Record(self.steps, "", {}, {}), is_best=True)[0].weights

    def assert_gradients_match_pytorch(self):
        files = {str(unit): write_unit(self.run, unit, grads) for unit, grads in self.gradients().items()}
        for name, ours, theirs in self._beside(files, EXPECTED[f"{self.name}.gradients"]):
            # A key's bias has no gradient but rounding's.
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * max(np.abs(theirs).max(), 1e-4), err_msg=name)

    def assert_matches_pytorch(self):
        self.assert_gradients_match_pytorch()
        metrics, files = self.train()
        np.testing.assert_allclose(metrics, EXPECTED[f"{self.name}.metrics"], rtol=1e-4)
        first = recorded.sampled(tiny_model(self.name)[1])
        for name, ours, changes in self._beside(files, EXPECTED[f"{self.name}.changes"]):
            np.testing.assert_allclose(ours - first[name], changes, rtol=0, atol=1e-4, err_msg=name)

    def _beside(self, files, expected):
        """The samples of each tensor that an export of `files` would write, with its part of `expected`."""
        base = self.source.open_checkpoint()
        tuned = overlaid(base, {unit_named(unit): self.run / WEIGHTS / name for unit, name in files.items()})
        tensors = tuned_tensors(base, tuned, self.source.family)
        untouched = {stored.name for key, stored in base.parameters.items() if tuned.parameters[key] is stored}
        for name, first in recorded.sampled(tiny_model(self.name)[1]).items():
            theirs, expected = np.split(expected, [len(first)])
            if name in tensors.keys() - untouched:
                yield name, recorded.sampled({0: np.frombuffer(b"".join(tensors[name].pieces()), "f4")})[0], theirs
            else:
                assert not theirs.any(), f"PyTorch trains {name}"
        assert not len(expected)
