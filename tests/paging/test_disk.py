"""A whole model whose experts stay on disk. `test_packed.py` has the store."""

import json
import os
import weakref

import jax
import numpy as np
import pytest

from pagedmoe.cli.main import main
from pagedmoe.common.errors import DoesNotFit, UserError
from pagedmoe.compare.platforms import read_platform
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.loading.task import Task
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.request import SamplingParams
from support.stepping import Stepper, load, prefill_then_decode
from support.tiny import PROMPT, write_tiny_model
from support.training import Training

ON_DISK = {"resident_experts": 0.25, "host_memory": 1}
GIB = 2**30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "granite")


@pytest.mark.parametrize("as_accelerator", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_logits_are_those_of_resident_experts(folder, as_accelerator):
    model = load(folder, **ON_DISK)
    model.experts.pool.shares_memory = not as_accelerator
    np.testing.assert_array_equal(prefill_then_decode(model, PROMPT), prefill_then_decode(load(folder), PROMPT))
    assert model.plan.on_disk and model.bytes_read


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["expert_dtype", "weight_dtype"])
def test_quantised_experts_come_from_a_store_with_the_same_logits(tmp_path, flag):
    options = {"folder": write_tiny_model(tmp_path, "kernel_sized"), "dtype": "bfloat16", flag: "int4"}
    expected, model = Stepper(load(**options)).feed(PROMPT[:16]), load(**options, **ON_DISK)
    np.testing.assert_array_equal(Stepper(model).feed(PROMPT[:16]), expected)
    assert model.bytes_read


@pytest.mark.slow
def test_training_reads_an_expert_once_in_each_pass_and_gives_the_same_gradients(folder):
    model = load(folder, **ON_DISK)
    gradients = Training(model, ["experts"]).gradients()
    jax.tree.map(np.testing.assert_array_equal, gradients, Training(load(folder), ["experts"]).gradients())
    assert 0 < model.bytes_read <= 2 * model.plan.demand.all_experts


def engine_on_disk(folder, **more):
    options = ModelOptions(model=str(folder), dtype="float32", **ON_DISK, **more)
    sizes = EngineOptions(max_model_len=8, max_num_batched_tokens=1, max_num_seqs=1)
    return Engine.load(options.open(), options, sizes)


@pytest.mark.slow
def test_a_run_begins_with_what_the_policy_learnt_in_the_one_before_which_freed_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("pagedmoe.paging.disk.policy_file.cache_folder", lambda: tmp_path)
    folder = write_tiny_model(tmp_path / "model", "granite")

    def tokens_remembered_after_a_run():
        engine = engine_on_disk(folder)
        complete_all(engine, [[1, 2]], [SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)])
        row = weakref.ref(next(iter(engine.model.disk_pool.pools[0]._held.values()))[0].base)
        engine.close()
        assert row() is None
        return engine.executor.policy_file.read().chosen[0].any(1).sum()

    assert [tokens_remembered_after_a_run() for _ in range(2)] == [3, 6]
    assert engine_on_disk(folder, paging_policy="lru").executor.policy_file.read() is None
    (file,) = (tmp_path / "policies").iterdir()
    os.truncate(file, 100)
    assert tokens_remembered_after_a_run() == 3


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 4096), os.utime, os.unlink])
def test_a_checkpoint_that_changes_under_a_run_is_named(tmp_path, change):
    engine = engine_on_disk(write_tiny_model(tmp_path, "granite"))
    change(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors"):
        complete_all(engine, [[1, 2]], [SamplingParams(max_tokens=2, temperature=0)])


def test_generate_counts_what_it_reads(folder, capsys):
    flags = f"--model={folder}", "--dtype=float32", "--resident_experts=0.25", "--device_memory=1GiB"
    assert main(["generate", *flags, "--prompt=Hi", "--max_tokens=8", "--json"]) == 0
    paging = json.loads(capsys.readouterr().out)["paging"]
    assert paging["bytes_read"] <= paging["bytes_copied"] and paging["misses"]


def planned(name, overrides=None, **options):
    machine = read_platform(name, overrides).machine
    return plan(open_model("qwen3-30b-a3b").architecture, machine, Task(ModelOptions(**options))).plan


def test_the_disk_is_used_only_for_what_the_host_cannot_hold():
    assert not planned("gpu-rtx3090", host_memory=45 * GIB).on_disk  # They fit once they are packed.
    tight = planned("gpu-rtx3090", host_memory=20 * GIB)
    assert tight.on_disk and 19.9 * GIB < tight.host_bytes <= 20 * GIB and not tight.pinned_bytes
    with pytest.raises(DoesNotFit, match="host memory"):
        planned("gpu-rtx3090", {"disk_bandwidth": None}, host_memory=20 * GIB)


def test_a_device_that_is_short_asks_for_no_host_memory_that_a_disk_can_stand_in_for():
    with pytest.raises(DoesNotFit, match=r"1.00GiB of device memory.*, disk .*at least --device_memory=\S+;"):
        planned("gpu-rtx3090", device_memory=GIB, host_memory=20 * GIB)


def test_on_a_cpu_the_device_budget_bounds_the_process_unless_the_host_has_its_own():
    roomy = {"host_memory": "200GB", "device_memory": "200GB"}
    bounded = planned("cpu", roomy, device_memory=8 * GIB)
    assert bounded.on_disk and bounded.device_bytes + bounded.host_bytes < 8.25 * GIB
    assert not planned("cpu", roomy, device_memory=8 * GIB, host_memory=60 * GIB).on_disk
    assert not planned("cpu", roomy, resident_experts=0.1).on_disk
    small = planned("cpu", {"host_memory": "16GiB", "device_memory": "16GiB"})
    assert small.on_disk and 14.9 * GIB < small.device_bytes + small.host_bytes <= 15 * GIB
