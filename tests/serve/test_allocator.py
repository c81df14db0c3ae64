"""The real plans and the real order of allocations, on a model of a GPU's allocators."""

import dataclasses
import itertools
import logging
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import DoesNotFit, UserError
from pagedmoe.common.progress import no_progress
from pagedmoe.configs import config_names
from pagedmoe.kernels.backend import Backend
from pagedmoe.models.loading import plan as planning
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.machine import allocators, device, hardware, machine
from pagedmoe.models.machine.hardware import Hardware
from pagedmoe.models.machine.machine import Machine
from pagedmoe.models.model import describe, tree_bytes
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.pools.buffers import Piece, cut_piece
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.paging_mode import bucket_modes
from pagedmoe.serve.memory.task import ServingTask
from pagedmoe.serve.step.executor import Executor
from pagedmoe.serve.step.programs import Programs
from support.allocator import GIB, MIB, Allocator, Buffer, load_weights, run_on
from support.tiny import write_tiny_model

CONTEXT = 400 * MIB


def gpu(gigabytes, taken=0):
    total = gigabytes * 10**9
    usable = allocators.usable_memory(int(allocators.MOST_FRACTION * total), total - CONTEXT - taken, total)
    return Hardware("gpu", "GPU", "9.0", 1, (usable,), total)


@pytest.fixture
def plan(monkeypatch):
    """`serve`'s programs for a provided model, and the variables that it would start JAX with."""
    monkeypatch.setattr(machine, "free_host_memory", lambda: 2**40)

    def make(name, card, sizes=None, **options):
        architecture = open_model(name).architecture
        task = ServingTask(ModelOptions(**options), sizes or EngineOptions())
        deployment = planning.plan(architecture, Machine.of(card), task)
        settings = allocators.settings(card.platform, deployment.budget.device, card.total, deployment.plan, 1)
        return Programs(describe(deployment), architecture.vocabulary), settings

    return make


def started(programs, size, monkeypatch):
    allocator = Allocator(size)
    run_on(allocator, monkeypatch)
    executor = Executor(programs)
    executor.weights = load_weights(allocator, programs.model)
    executor.warm_up(no_progress, rehearse=False)
    return executor, allocator


def step(executor):
    """The largest, while the one before is still in flight."""
    first = executor.splits[0]
    mode = bucket_modes(first.limits.paging_mode, first.limits.max_step_tokens, first.model.layout)[-1]
    return [executor.step(first.blank_input(first.limits.max_step_tokens), mode) for _ in range(2)]


def move(executor, split):
    sizes = zip(executor.splits[executor.split].pages, executor.splits[split].pages, strict=True)
    executor.move(split, [range(min(*pair, 50)) for pair in sizes])


@pytest.mark.parametrize("gigabytes", [24, 40, 80])
@pytest.mark.parametrize("name", config_names("models"))
@pytest.mark.slow
def test_a_server_starts_and_makes_every_move_with_all_its_slots(name, gigabytes, plan, monkeypatch, caplog):
    card = gpu(gigabytes)
    if (name, gigabytes) in {
        *itertools.product(["gemma4-31b", "glm-4.5", "qwen3.5-27b"], [24, 40]),
        ("deepseek-v3", 24),
    }:
        with pytest.raises(DoesNotFit):
            plan(name, card)
        return
    programs, settings = plan(name, card)
    executor, _ = started(programs, int(float(settings[allocators.FRACTION]) * card.total), monkeypatch)
    planned = [split.model.plan for split in executor.splits]
    step(executor)
    assert (len(planned) > 1) == programs.model.plan.paged
    for split in itertools.chain(*itertools.permutations(range(len(planned)))):
        if split != executor.split:
            move(executor, split)
        assert executor.split == split
        step(executor)
    assert [split.model.plan for split in executor.splits] == planned and not caplog.records


def test_the_slots_do_not_swallow_a_small_steps_scratch(plan, monkeypatch, caplog):
    sizes = EngineOptions(max_model_len=4096, max_num_seqs=32, max_num_batched_tokens=64)
    programs, _ = plan("granite-3.1-1b-a400m", gpu(80), sizes, device_memory=1300 * MIB)
    executor, _ = started(programs, 1300 * MIB, monkeypatch)
    assert step(executor) and not caplog.records


def test_the_model_refuses_what_a_device_would(plan):
    """A new KV cache beside the old one splits the slots' hole, and a full device cannot be tuned on."""
    card, allocator = gpu(24), Allocator(gpu(24).usable[0])
    programs, _ = plan("qwen3-30b-a3b", card)
    small, _, large = (programs.at_split(tokens).model.plan for tokens in programs.limits.splits)
    held = [Buffer(allocator, size) for size in (small.demand.weights, small.demand.kv, small.slot_bytes)]
    with pytest.raises(jax.errors.JaxRuntimeError):
        for after in (large, small):
            held[2] = None
            held[1] = Buffer(allocator, after.demand.kv)
            held[2] = Buffer(allocator, after.slot_bytes)
    model = plan("gemma4-31b", gpu(80))[0].model
    free = gpu(80).usable[0] - model.plan.device_bytes + model.plan.demand.scratch
    assert max(map(tree_bytes, jax.tree.leaves(model.decoder))) > 10 * GIB > free


def test_without_a_warm_up_a_gpu_still_compiles_first(plan, monkeypatch):
    programs, allocator = plan("gemma4-31b", gpu(80))[0], Allocator(gpu(80).usable[0])
    run_on(allocator, monkeypatch)
    weights, executor = load_weights(allocator, programs.model), Executor(programs)
    assert step(executor) and executor.step(programs.blank_input(1), "cache") and weights


def test_slots_that_do_not_fit_become_fewer(plan, monkeypatch, caplog):
    programs, _ = plan("qwen3-30b-a3b", gpu(24))
    executor, _ = started(programs, gpu(24).usable[0] - 3 * GIB, monkeypatch)
    assert 0.7 < executor.model.plan.slots / programs.model.plan.slots < 0.9
    assert "no room for" in caplog.text
    with pytest.raises(UserError, match="lower --device_memory"):
        started(programs, programs.model.plan.demand.weights + GIB, monkeypatch)


@pytest.mark.parametrize("gigabytes", [24, 40])
@pytest.mark.parametrize("options", [{}, {"pack_experts": False}, {"expert_dtype": "int8", "resident_experts": 0.1}])
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gemma4-26b-a4b", "mixtral-8x7b"])
def test_pinned_memory_is_the_pool_and_at_most_a_gibibyte_more(name, options, gigabytes, plan):
    programs, settings = plan(name, gpu(gigabytes), **options)
    pool, pinned = programs.model.plan.pool_bytes, Allocator(int(settings.get(allocators.PINNED_LIMIT, 64)) * GIB, True)
    pinned.allocate(pool)
    assert pool <= pinned.held <= pool + GIB


def test_left_to_grow_the_allocators_would_hold_far_more(plan):
    model = plan("qwen3-30b-a3b", gpu(80), device_memory=24 * GIB)[0].model
    pinned, on_device = Allocator(2**40, grows=True), Allocator(gpu(80).usable[0], grows=True)
    pinned.allocate(model.plan.pool_bytes)
    held = load_weights(on_device, model), Buffer(on_device, model.plan.slot_bytes)
    assert pinned.held == 64 * GIB and on_device.held > 32 * GIB and held


@pytest.mark.parametrize(("taken", "asked"), [(0, None), (3 * GIB, None), (3 * GIB, 24 * GIB), (0, 12 * GIB)])
def test_the_device_allocator_is_the_budget_and_within_free_memory(taken, asked, plan):
    card = gpu(24, taken)
    programs, settings = plan("qwen3-30b-a3b", card, device_memory=asked)
    region = float(settings[allocators.FRACTION]) * card.total
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in settings
    assert (
        programs.model.plan.device_bytes - MIB
        < region
        < min(card.total - CONTEXT - taken - GIB / 2, (asked or 2**40) + MIB)
    )


def test_free_memory_comes_from_the_driver(monkeypatch):
    monkeypatch.setenv(allocators.FRACTION, "0.5")
    monkeypatch.setattr(hardware, "look", lambda: dataclasses.replace(gpu(24), usable=(12 * 10**9,)))
    monkeypatch.setattr(hardware, "_cuda_version", lambda: 13000)
    for free, usable in ((20 * 10**9, 12 * 10**9), (10 * 10**9, 9_040_000_000), (MIB, 0)):
        monkeypatch.setattr(hardware, "_cuda_memory", lambda _, free=free: (free, 24 * 10**9))
        assert hardware._look_at_free_memory().usable == (usable,)


def test_the_host_budget_leaves_room_for_what_is_pinned_beyond_the_pool(monkeypatch):
    monkeypatch.setattr(machine, "free_host_memory", lambda: 50 * GIB)
    both = Machine.of(dataclasses.replace(gpu(24), devices=2, usable=(20 * GIB, GIB)))
    one, two = (both.budget(devices, None, None, None) for devices in (1, 2))
    assert (one.device, one.host, two.device, two.host) == (20 * GIB, 49 * GIB, GIB, 48 * GIB)


def test_a_tpu_premaps_its_pools(plan):
    programs, settings = plan("qwen3-30b-a3b", Hardware("tpu", "TPU v5 lite", "TPU v5 lite", 1, (15 * GIB,), 15 * GIB))
    premapped = int(settings.pop(allocators.PREMAPPED))
    assert 0 < premapped - programs.model.plan.pool_bytes <= GIB and premapped % 4096 == 0 and not settings


def test_a_pool_beyond_the_pinned_limit_names_the_fix(monkeypatch):
    monkeypatch.setenv(allocators.PINNED_LIMIT, "64")
    allocators.check_pinned_limit("gpu", 64 * GIB)
    with pytest.raises(UserError, match=r"host memory.*XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=85"):
        allocators.check_pinned_limit("gpu", 84 * GIB)


def test_a_program_with_no_room_to_tune_is_compiled_untuned(caplog):
    class Lowered:
        def compile(self, options):
            if "xla_gpu_autotune_level" not in options:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 10GiB")
            return options

    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    assert device.compile_program(Lowered(), Backend("xla", "gpu")) == device._GPU_OPTIONS | untuned
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 200))
def test_pieces_for_a_gpu_are_small_and_cover_the_array_once(shape, most):
    values, whole = (
        np.arange(1, 1 + np.prod(shape), dtype=np.int16).reshape(shape),
        np.zeros(np.add(shape, 2), np.int16),
    )
    for start, part in cut_piece(Piece((2,) * len(shape), values), most):
        assert part.nbytes <= max(most, 2)
        whole[tuple(map(slice, start, np.add(start, part.shape)))] += part
    np.testing.assert_array_equal(whole, np.pad(values, (2, 0)))


_UNTIL_OPENING = """
import os, sys, jax
from pagedmoe.cli.main import main
from pagedmoe.models.loading import load as loading
from pagedmoe.models.machine import allocators, hardware

def opening():
    print(hardware.is_open(), os.environ[allocators.FRACTION], os.environ[allocators.PINNED_LIMIT], flush=True)
    os._exit(0)

loading.survey = lambda: hardware.Hardware("gpu", "GPU", "9.0", 1, (2**33,), 2**34)
loading.first_run.try_kernels = lambda use, *_: use.names and loading.Findings()
jax.local_devices = opening
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "serve", "finetune"])
def test_no_command_opens_the_device_before_its_plan_is_made(command, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "One row."}')
    flags = {
        "generate": ["--prompt=Hi", "--paging_policy=static"],
        "serve": ["--port=0"],
        "finetune": [f"--data={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/run", "--max_length=32"],
    }
    model = f"--model={write_tiny_model(tmp_path / 'model', 'kernel_sized')}", "--resident_experts=0.5"
    command = [sys.executable, "-P", "-c", _UNTIL_OPENING, command, *model, "--device_memory=4GiB", *flags[command]]
    process = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PAGEDMOE_CACHE": str(tmp_path)}
    )
    assert process.stdout.split()[-3:] == ["False", "0.25000000", "1"], process.stderr
