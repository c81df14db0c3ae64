"""A first run tries its kernels. Here the CPU's native ones stand for an accelerator's."""

import dataclasses

import jax.numpy as jnp
import pytest

from pagedmoe.common.child import ChildError
from pagedmoe.common.errors import UserError
from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.expert_ffn.routed import choose_plan
from pagedmoe.models.loading import load as loading
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.task import Task
from pagedmoe.models.machine import findings as checked
from pagedmoe.models.machine import machine
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.machine.hardware import Hardware
from pagedmoe.models.machine.kernel_choice import KernelChoice
from pagedmoe.models.trials import first_run, isolation
from pagedmoe.models.trials.attempt import KernelResult, attempt
from pagedmoe.models.trials.cases import kernel_cases
from pagedmoe.models.trials.routed import expert_layer
from pagedmoe.models.weights.matrices import with_weight_dtype
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve import SamplingParams
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from support import faults
from support.gpu import GPU
from support.tiny import write_tiny_model

H100 = Hardware("gpu", "NVIDIA H100", "9.0", 1, (75 * 2**30,), 80 * 2**30, "driver 1")
QWEN = open_model("qwen3-30b-a3b").architecture


@pytest.fixture(autouse=True)
def findings(tmp_path, monkeypatch):
    monkeypatch.setattr(checked, "cache_folder", lambda: tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("gpt-oss-20b", {"paged_attention", "flash_attention"}),
        ("glm-4.7-flash", {"paged_attention", "flash_attention"}),
        ("qwen3.5-35b-a3b", {"paged_attention", "flash_attention", "delta_rule", "delta_training"}),
    ],
)
def test_sound_kernels_pass_the_cases_of_sinks_latents_and_the_recurrence(model, names):
    architecture, dtype = dataclasses.replace(open_model(model).architecture, moe=None), jnp.dtype("bfloat16")
    rig = isolation.FirstDevice(dtype, choose_backend("cpu", "", architecture, dtype))
    results = [attempt(case, model, rig, "compared") for case in kernel_cases(architecture, dtype, rig.backend, 32)]
    assert {result.name for result in results if result.custom_calls} == names | {"linear", "sampling"}
    assert [result.error for result in results] == [None] * len(results)


@pytest.mark.slow
def test_kernels_that_lie_crash_and_hang_are_replaced_and_the_run_goes_on(tmp_path, monkeypatch, caplog):
    source = open_model(str(write_tiny_model(tmp_path / "model", "kernel_sized")))

    def answer(**options):
        model = ModelOptions(model=source.name, resident_experts=0.5, pack_experts=False, **options)
        engine = Engine.load(source, model, EngineOptions(max_model_len=16, max_num_batched_tokens=1))
        return complete_all(engine, [[1, 2, 3]], [SamplingParams(max_tokens=4, temperature=0)]), engine.model.backend

    expected, _ = answer(kernels="paged_attention=xla,expert_ffn=xla,miss_copy=loop")
    faults.inject(monkeypatch, tmp_path, paged_attention="lie", expert_ffn="crash", miss_copy="hang")
    monkeypatch.setattr(first_run, "PLATFORMS", ("cpu",))
    monkeypatch.setattr(isolation, "CASE_SECONDS", 30)
    actual, backend = answer()
    assert actual == expected
    assert (backend.failed, backend.miss_copy) == ({"paged_attention", "expert_ffn"}, "loop")
    assert all(cause in caplog.text for cause in ("differs from its reference", "signal 11", "did not finish"))
    assert all(f"{op} failed here" in str(backend) for op in ("paged_attention", "expert_ffn", "miss_copy"))
    monkeypatch.setattr(first_run, "attempt_all", None)
    assert answer() == (expected, backend)


class Device:
    """An H100 on which the cases that `fails` names do so. It keeps the names of each round."""

    def __init__(self, monkeypatch, fails=lambda name, backend: None, hardware=H100):
        self.rounds, self._fails = [], fails
        monkeypatch.setattr(loading, "survey", lambda: hardware)
        monkeypatch.setattr(machine, "free_host_memory", lambda: 2**40)
        monkeypatch.setattr(loading, "is_open", lambda: True)
        monkeypatch.setattr(first_run, "attempt_all", self._attempt_all)
        monkeypatch.setattr(first_run.os, "cpu_count", lambda: 16)

    def _attempt_all(self, suite, model, rig, basis):
        _, names, child, children = suite.args
        self.rounds += [list(names)] * (child == 0)
        for name in names[child::children]:
            error = self._fails(name, rig.backend)
            yield KernelResult(name, model, "", "", basis, ok=error is None, error=error)

    def backend(self, work="serving", **options):
        self.rounds.clear()
        task = type("Working", (Task,), {"work": lambda *_: work})(ModelOptions(**{"resident_experts": 0.5} | options))
        return loading.plan_here(QWEN, task).backend


@pytest.mark.parametrize(
    ("work", "options", "names"),
    [
        ("serving", {}, ["paged_attention", "norms", "routed_ffn", "packed_ffn", "routing", "miss_copy", "pager"]),
        ("serving", {"resident_experts": 1}, ["paged_attention", "norms", "routed_ffn", "routing"]),
        ("serving", {"expert_dtype": "int4"}, ["paged_attention", "norms", "quantised_ffn", "routing"]),
        (
            "serving",
            {"weight_dtype": "int4", "resident_experts": 1},
            ["paged_attention", "coded_linear", "norms", "coded_ffn", "routing"],
        ),
        (
            "training",
            {"weight_dtype": "int8", "resident_experts": 0.1},
            ["flash_attention", "coded_linear", "coded_forward", "coded_backward", "grouped_matmul", "miss_copy"],
        ),
        (
            "shifted",
            {"resident_experts": 1},
            ["paged_attention", "norms", "expert_forward", "grouped_matmul", "routing"],
        ),
        (
            "shifted",
            {"expert_dtype": "int8", "resident_experts": 0.1},
            ["paged_attention", "norms", "quantised_forward", "grouped_matmul", "routing", "miss_copy", "pager"],
        ),
        (
            "training",
            {"expert_dtype": "int8", "resident_experts": 0.1},
            ["flash_attention", "quantised_forward", "quantised_backward", "grouped_matmul", "miss_copy"],
        ),
        ("serving", {"kernels": "xla"}, ["miss_copy", "pager"]),
        ("serving", {"kernels": "expert_ffn=split,miss_copy=kernel,norms=xla,routing=kernel"}, ["paged_attention"]),
    ],
)
def test_a_run_tries_the_kernels_that_it_uses_once(work, options, names, monkeypatch):
    device = Device(monkeypatch)
    backend = device.backend(work, **options)
    assert [name for round in device.rounds for name in round] == names
    assert (device.backend(work, **options), device.rounds) == (backend, [])


@pytest.mark.parametrize("stored", [None, "packed", "int4", "coded"])
@pytest.mark.parametrize("work", ["serving", "shifted", "training"])
def test_every_name_has_a_case(work, stored):
    granite = open_model("granite-3.1-1b-a400m").architecture
    granite = with_weight_dtype(granite, "int4") if stored == "coded" else granite
    for backend in (GPU, Backend("pallas-tpu", "tpu")):
        rig = isolation.FirstDevice(jnp.dtype("bfloat16"), backend)
        use = first_run.Use(granite, rig, work, stored, paged=True, fp8_cache=work == "serving")
        assert {case.name for case in use.cases(use.names)} == set(use.names)


def test_a_grace_gpu_reads_in_place_unless_that_fails_its_trial(monkeypatch):
    gh200 = dataclasses.replace(H100, device_kind="NVIDIA GH200 480GB")
    assert not Device(monkeypatch).backend().chip.coherent
    device = Device(monkeypatch, hardware=gh200)
    assert device.backend().chip.coherent and "in_place" in device.rounds[0]
    failing = Device(monkeypatch, lambda name, _: "wrong" if name == "in_place" else None, gh200)
    backend = failing.backend(expert_dtype="int8", resident_experts=0.1)
    assert (backend.chip.coherent, backend.miss_copy) == (False, "kernel") and "copied first" in str(backend)


def test_a_new_driver_is_tried_again(monkeypatch):
    Device(monkeypatch).backend()
    device = Device(monkeypatch, hardware=dataclasses.replace(H100, runtime="driver 2"))
    device.backend()
    assert device.rounds


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda name, _: name == "routed_ffn", ("dispatched", True, "kernel")),
        (lambda name, _: name in ("routed_ffn", "expert_ffn"), ("dispatched", False, "kernel")),
        (lambda name, backend: (name, backend.miss_copy) == ("pager", "kernel"), ("split", True, "loop")),
        (lambda name, _: name == "miss_copy", ("split", True, "host")),
    ],
)
def test_an_op_that_fails_takes_its_next_form_which_is_tried_too(fails, expected, monkeypatch):
    device = Device(monkeypatch, lambda name, backend: "wrong" if fails(name, backend) else None)
    backend = device.backend()
    form = choose_plan(expert_layer(QWEN, 1), "bfloat16", backend).form
    assert (form, backend.is_pallas("expert_ffn"), backend.miss_copy) == expected
    assert (device.backend(), device.rounds) == (backend, [])
    forced = device.backend(kernels="expert_ffn=kernel,miss_copy=kernel")
    assert (forced.is_pallas("expert_ffn"), forced.miss_copy, len(forced.expert_forms)) == (True, "kernel", 4)


@pytest.mark.parametrize(("name", "op"), [("coded_ffn", "expert_ffn"), ("coded_linear", "linear")])
def test_a_coded_kernel_that_fails_is_left_to_xla(name, op, monkeypatch):
    device = Device(monkeypatch, lambda tried, _: "wrong" if tried == name else None)
    backend = device.backend(weight_dtype="int4")
    assert [each for each in ("expert_ffn", "linear") if not backend.is_pallas(each)] == [op]
    assert f"{name} failed here" in backend.reason
    assert device.backend().is_pallas("expert_ffn")


def no_child(name, backend):
    raise ChildError("the device is busy")


@pytest.mark.parametrize("fails", [no_child, lambda *_: "RESOURCE_EXHAUSTED: Out of memory"])
def test_a_kernel_that_cannot_be_tried_is_left_out_of_this_run_only(fails, monkeypatch):
    backend = Device(monkeypatch, fails).backend()
    assert (backend.failed, backend.miss_copy) == ({"paged_attention", "expert_ffn", "norms", "routing"}, "host")
    assert Device(monkeypatch).backend().reason == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fast", "use auto, xla, or OP=FORM for paged_attention"),
        ("miss_copy=xla", "its forms are kernel, loop, host"),
        ("packing=xla,packing=kernel", "two forms"),
        ("xla,expert_ffn=fused", "leaves no kernel"),
    ],
)
def test_a_bad_choice_of_kernels_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        ModelOptions(kernels=text)


def test_a_choice_of_kernels_is_named_or_refused():
    backend = KernelChoice.parse(" Expert_FFN = fused, packing=xla").apply(GPU)
    assert choose_plan(expert_layer(QWEN, 1), "bfloat16", backend).form == "fused"
    assert not backend.is_pallas("packing") and "--kernels asks for packing=xla" in str(backend)
    assert KernelChoice.parse("xla").apply(GPU) == Backend("xla", "gpu", "loop", "--kernels asks for it")
    assert KernelChoice.parse("auto").apply(GPU) == GPU
    with pytest.raises(UserError, match="xla on gpu has no such kernel"):
        KernelChoice.parse("paged_attention=kernel").apply(Backend("xla", "gpu"))


@pytest.mark.parametrize(("gibibytes", "children"), [(75, 4), (9, 2), (3, 1)])
def test_a_gpu_shares_the_cases_among_as_many_children_as_it_has_room_for(gibibytes, children, monkeypatch):
    monkeypatch.setattr(first_run.os, "cpu_count", lambda: 16)
    shares, rig = [], isolation.FirstDevice(jnp.dtype(jnp.bfloat16), GPU)
    monkeypatch.setattr(first_run, "attempt_all", lambda suite, *_: shares.append([case[:2] for case in suite()]) or ())
    use = first_run.Use(QWEN, rig, "serving", None, paged=False)
    card = dataclasses.replace(H100, usable=(gibibytes * 2**30,))
    first_run.try_kernels(use, card, checked.Findings(), "qwen", GPU, ())
    assert len(shares) == children
    assert sorted(case for share in shares for case in share) == sorted(case[:2] for case in use.cases(use.names))
