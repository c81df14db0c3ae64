"""Quantised experts as a storage format of a whole model."""

import dataclasses
import os
import re
import shutil

import jax
import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.common.sizes import parse_size
from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.formats.quantised import encode
from pagedmoe.models.loading.load import plan_here
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.loading.task import Task
from pagedmoe.models.machine.machine import Machine
from pagedmoe.models.weights.source import open_model
from support.planning import with_kernels
from support.quantised import write_dequantised
from support.stepping import Stepper, load
from support.tiny import PROMPT, tiny_model, write_checkpoint, write_tiny_model
from support.training import Training, assert_gradients_close

slow = pytest.mark.slow


def logits(folder, *arguments, **options):
    stepper = Stepper(load(folder, *arguments, **options))
    return np.concatenate([stepper.feed(PROMPT[:16]), stepper.feed(PROMPT[16:17], bucket=16)])


@pytest.mark.parametrize(
    ("name", "bits", "backend", "dtype"),
    [
        ("kernel_sized", 4, None, "bfloat16"),
        pytest.param("qwen3", 8, None, "float32", marks=slow),  # Its experts are narrower than a group.
        pytest.param("kernel_sized", 8, None, "bfloat16", marks=slow),
        pytest.param("kernel_sized", 4, None, "float32", marks=slow),
        pytest.param("kernel_sized", 4, Backend("xla", "cpu", miss_copy="host"), "bfloat16", marks=slow),
    ],
)
def test_logits_are_those_of_the_dequantised_weights_at_every_residency(tmp_path, name, bits, backend, dtype):
    folder = write_tiny_model(tmp_path / "model", name)
    options = {"backend": backend, "dtype": dtype, "expert_dtype": f"int{bits}"}
    resident = logits(folder, **options)
    demand = load(folder, **options).plan.demand
    for slots, policy in [(demand.layers, "lru"), (demand.count - 1, "successors")]:
        share = (slots + 0.5) / demand.count * demand.expert_bytes / demand.unpacked_bytes
        paged = options | {"resident_experts": share, "paging_policy": policy}
        assert load(folder, **paged).plan.slots == slots
        np.testing.assert_array_equal(logits(folder, **paged), resident)
    expected = logits(
        write_dequantised(tmp_path / "plain", *tiny_model(name), bits), backend, dtype, pack_experts=False
    )
    np.testing.assert_allclose(resident, expected, rtol=0, atol=1e-5)
    assert abs(resident - logits(folder, backend, dtype, pack_experts=False)).max() > 1e-3


@slow
@pytest.mark.parametrize(("bits", "dtype", "share"), [(4, "float32", 0.1), (8, "bfloat16", 0.35)])
def test_lora_gets_the_gradients_of_the_dequantised_weights(tmp_path, bits, dtype, share):
    folder, name = write_tiny_model(tmp_path / "model", "kernel_sized"), f"int{bits}"
    plain = write_dequantised(tmp_path / "plain", *tiny_model("kernel_sized"), bits)
    paged = load(folder, dtype=dtype, expert_dtype=name, resident_experts=share)
    assert paged.plan.paged
    resident = Training(load(folder, dtype=dtype, expert_dtype=name)).gradients()
    jax.tree.map(np.testing.assert_array_equal, Training(paged).gradients(), resident)
    assert_gradients_close(resident, Training(load(plain, dtype=dtype, pack_experts=False)).gradients())


class TestCache:
    @pytest.fixture
    def start(self, tmp_path, monkeypatch):
        """Loads the model, and gives its words and how many experts were quantised."""
        calls, quantise = [], encode.quantise
        monkeypatch.setattr(encode, "quantise", lambda *arguments: calls.append(1) or quantise(*arguments))
        monkeypatch.setattr("pagedmoe.models.weights.quantising.cache_folder", lambda: tmp_path / "cache")
        write_tiny_model(tmp_path / "model", "kernel_sized")

        def start(expert_dtype="int4"):
            calls.clear()
            return np.array(load(tmp_path / "model", expert_dtype=expert_dtype).experts.weights), len(calls)

        return start

    def test_it_keeps_to_the_caches_limit(self, start, tmp_path, monkeypatch, caplog):
        size = start()[0].nbytes
        monkeypatch.setenv("PAGEDMOE_CACHE_LIMIT", str(size))
        assert (start("int8")[1], start("int8")[1], start()[1]) == (8, 8, 0) and "allows less" in caplog.text
        monkeypatch.setenv("PAGEDMOE_CACHE_LIMIT", str(2 * size))
        assert (start("int8")[1], start("int8")[1], start()[1]) == (8, 0, 8)

    def test_a_store_has_no_second_copy(self, start, tmp_path):
        assert load(tmp_path / "model", expert_dtype="int4", resident_experts=0.1, host_memory=1).plan.on_disk
        assert not list(tmp_path.glob("cache/experts/*/*"))

    def test_only_what_is_missing_or_damaged_is_made_again(self, start, tmp_path):
        words, count = start()
        assert (count, start()[1]) == (8, 0)
        gone, cut, flipped, empty, *_ = sorted((tmp_path / "cache").glob("experts/*/*"))
        assert (start("int8")[1], start()[1]) == (8, 0)
        gone.unlink()
        cut.write_bytes(cut.read_bytes()[:-1])
        flipped.write_bytes((whole := flipped.read_bytes())[:99] + bytes([whole[99] ^ 1]) + whole[100:])
        empty.write_bytes(b"")
        again, count = start()
        np.testing.assert_array_equal(again, words)
        assert (count, start()[1]) == (4, 0)

    def test_new_weights_with_the_old_size_and_time_are_noticed(self, start, tmp_path):
        (words, _), file = start(), tmp_path / "model/model.safetensors"
        before, (config, tensors) = file.stat(), tiny_model("kernel_sized")
        write_checkpoint(file.parent, config, {name: -values for name, values in tensors.items()})
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        again, count = start()
        assert count == 8 and (again != words).any()
        assert len(list((tmp_path / "cache").glob("experts/*/*"))) == 8

    @pytest.mark.parametrize("cause", ["nearly full", "Not a directory"])
    def test_a_cache_that_cannot_be_written_costs_only_a_warning(self, start, tmp_path, monkeypatch, caplog, cause):
        if cause == "nearly full":
            usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
            monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        else:
            (tmp_path / "cache").touch()
        assert start()[1] == 8
        assert caplog.text.count(cause) == 1 and not list(tmp_path.glob("cache/experts/*/*"))


def test_an_expert_that_is_not_finite_is_named(tmp_path):
    config, tensors = tiny_model("kernel_sized")
    tensors[next(name for name in tensors if "layers.1." in name and "experts.2.w2" in name)][3, 3] = np.nan
    with pytest.raises(UserError, match=r"Expert 2 of layer 1 .*NaN"):
        load(write_checkpoint(tmp_path, config, tensors), expert_dtype="int8")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("granite-3.1-1b-a400m", {"expert_dtype": "int3"}, "use int8 or int4"),
        ("granite-3.1-1b-a400m", {"expert_dtype": "int4", "pack_experts": True}, "cannot be packed"),
        ("gemma4-31b", {"expert_dtype": "int4"}, "no experts"),
    ],
)
def test_flags_that_cannot_work_are_refused(name, options, cause):
    with pytest.raises(UserError, match=cause):
        plan_here(open_model(name).architecture, Task(ModelOptions(**options)))


def test_a_mesh_may_not_cut_through_groups(tmp_path):
    architecture = open_model(str(write_tiny_model(tmp_path, "qwen3"))).architecture
    task = Task(ModelOptions(dtype="float32", mesh="tensor=2", expert_dtype="int8"))
    with pytest.raises(UserError, match="tensor=2 would cut"):
        plan(architecture, with_kernels(Backend("xla", "tpu")), task)


def test_a_model_that_does_not_fit_is_offered_each_format_with_what_it_needs(monkeypatch):
    monkeypatch.setattr(Machine, "of", lambda own, of=Machine.of: dataclasses.replace(of(own), has_disk=False))
    architecture = open_model("granite-3.1-1b-a400m").architecture

    def describe(device, host, expert_dtype=None):
        options = ModelOptions(device_memory=device, host_memory=host, expert_dtype=expert_dtype)
        return plan_here(architecture, Task(options)).plan

    with pytest.raises(UserError) as refusal:
        describe(2**29, 2**30)
    sizes = r"it needs device (\S+) with a host pool of (\S+), or device (\S+) with none"
    offers = re.findall(rf"--expert_dtype=(\w+) ([\w ]+): {sizes}", str(refusal.value))
    assert [offer[:2] for offer in offers] == [("int8", "does not fit either"), ("int4", "fits")]
    for name, _, *needs in offers:
        least, pool, whole = map(parse_size, needs)
        assert describe(least, pool, name).paged and not describe(whole, 1, name).paged
        with pytest.raises(UserError):
            describe(int(0.97 * least), pool, name)
