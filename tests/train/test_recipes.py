"""Settings, and the recipes in `configs/recipes`."""

import math
from importlib import resources

import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.cli import finetune
from pagedmoe.cli.options import read_options
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.common.errors import UserError
from pagedmoe.configs import config_names
from pagedmoe.kernels import expert_train, flash_attention, grouped_matmul
from pagedmoe.kernels.backend import Backend
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.weights.source import open_model
from pagedmoe.train.optimiser import learning_rate
from pagedmoe.train.settings import Recipe, RunOptions
from pagedmoe.train.task import TrainingTask
from support.planning import on_one_device, with_kernels

BF16 = jnp.dtype(jnp.bfloat16)
TPU, OLDER_GPU = Backend("pallas-tpu", "tpu"), Backend("xla", "gpu")
GPU = Backend("pallas-gpu", "gpu", "kernel")
# The back end and the device memory that each recipe's comment promises.
PROMISES = {
    "gemma4-26b-a4b": (TPU, 16e9),
    "gemma4-31b": (TPU, 95e9),
    "glm-4.5-air": (OLDER_GPU, 37 * 2**30),
    "glm-4.5": (OLDER_GPU, 75 * 2**30),
    "glm-4.7-flash": (OLDER_GPU, 22 * 2**30),
    "gpt-oss-20b": (GPU, 11 * 2**30),
    "gpt-oss-120b": (GPU, 22 * 2**30),
    "deepseek-v3": (GPU, 75 * 2**30),
    "granite-3.1-1b-a400m": (Backend("xla", "cpu"), 6e9),
    "llama-3.1-8b": (OLDER_GPU, 22 * 2**30),
    "mixtral-8x7b": (OLDER_GPU, 22 * 2**30),
    "qwen3-30b-a3b": (OLDER_GPU, 22 * 2**30),
    "qwen3.5-27b": (GPU, 75 * 2**30),
    "qwen3.5-35b-a3b": (GPU, 15 * 2**30),
    "qwen3.8-flash-next": (OLDER_GPU, 22 * 2**30),
    "qwen3-8b": (OLDER_GPU, 22 * 2**30),
}


def deployed(architecture, backend, recipe, length=512, memory=2**50):
    task = TrainingTask(on_one_device(pack_experts=False), recipe, length)
    return plan(architecture, with_kernels(backend, memory=memory), task)


def test_every_described_model_has_a_recipe_to_give_its_hub_id():
    assert config_names("recipes") == config_names("models")


@pytest.mark.parametrize("name", config_names("recipes"))
def test_a_recipe_parses_and_fits_the_device_it_names(name):
    parse_flags(finetune.FLAGS, [f"--config={resources.files('pagedmoe.configs') / 'recipes' / name}.yaml"])
    (backend, memory), recipe, architecture = (
        PROMISES[name],
        finetune.recipe_from_flags(),
        open_model(name).architecture,
    )
    recipe.lora.all_adapted(architecture)
    assert deployed(architecture, backend, recipe, finetune.FLAGS.max_length, int(memory)).plan.device_bytes <= memory


def test_a_setting_that_would_be_dropped_is_refused(tmp_path):
    (tmp_path / "twice.yaml").write_text("data: a.jsonl\nsteps: 3\ndata: b.jsonl\n")
    (tmp_path / "list.yaml").write_text("data: [a.jsonl, b.jsonl]\n")
    with pytest.raises(UserError, match="sets data twice"):
        parse_flags(finetune.FLAGS, [f"--config={tmp_path / 'twice.yaml'}"])
    with pytest.raises(UserError, match="--config is given twice"):
        parse_flags(finetune.FLAGS, [f"--config={tmp_path / name}" for name in ("twice.yaml", "list.yaml")])
    parse_flags(finetune.FLAGS, [f"--config={tmp_path / 'list.yaml'}"])
    assert finetune.FLAGS.data == ["a.jsonl", "b.jsonl"]


def test_yamls_own_words_for_off_and_for_nothing_are_taken(tmp_path):
    (tmp_path / "own.yaml").write_text("packing: No\neval_data: []\n")
    parse_flags(finetune.FLAGS, [f"--config={tmp_path / 'own.yaml'}"])
    assert (finetune.FLAGS.packing, finetune.FLAGS.eval_data) == (False, None)


def test_an_empty_eval_data_is_none():
    parse_flags(finetune.FLAGS, ["--eval_data="])
    assert read_options(finetune.FLAGS, RunOptions, data="a").eval_data is None


def test_the_plan_counts_the_factors_and_both_moments():
    architecture = open_model("granite-3.1-1b-a400m").architecture
    demand = deployed(architecture, TPU, Recipe()).plan.demand
    assert demand.optimiser == 3 * 4 * 23_396_352  # PEFT's count of trainable parameters.


@pytest.mark.parametrize("op", [expert_train, flash_attention, grouped_matmul])
def test_a_kernel_that_cannot_train_a_model_gives_way_to_xla_and_says_why(op, monkeypatch):
    architecture = open_model("qwen3-30b-a3b").architecture
    assert deployed(architecture, TPU, Recipe()).backend == TPU
    monkeypatch.setattr(op, "unsupported", lambda *_: "too wide")
    backend = deployed(architecture, TPU, Recipe()).backend
    assert str(backend) == "xla on tpu (no training kernel: too wide)"


@pytest.mark.parametrize(
    ("recipe", "shares"),
    [
        (Recipe(steps=1), [1]),
        (Recipe(steps=20), [1 / 3, 2 / 3, *((1 + math.cos(math.pi * n / 18)) / 2 for n in range(18))]),
        (Recipe(steps=5, warmup_steps=1, schedule="linear"), [0.5, 1, 0.75, 0.5, 0.25]),
        (Recipe(steps=2, warmup_steps=3, schedule="constant"), [0.25, 0.5]),
    ],
)
def test_the_rate_warms_up_and_decays(recipe, shares):
    rates = [learning_rate(recipe, step) for step in range(recipe.steps)]
    np.testing.assert_allclose(rates, np.multiply(shares, recipe.learning_rate), rtol=1e-4)


def test_a_batch_that_cannot_fit_is_refused_by_its_flag():
    task = TrainingTask(on_one_device(), Recipe(batch_size=10**9), 512)
    with pytest.raises(UserError, match="A lower --batch_size"):
        plan(open_model("qwen3-8b").architecture, with_kernels(GPU, memory=80 * 2**30), task)
