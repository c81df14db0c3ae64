import itertools
import json

import jax.numpy as jnp
import pytest

from pagedmoe.cli.main import main
from pagedmoe.compare.check import device
from pagedmoe.compare.platforms import read_platform
from pagedmoe.configs import config_names
from pagedmoe.kernels.expert_ffn.routed import choose_plan, rank_plans
from pagedmoe.kernels.plans import ExpertLayer, Plan
from pagedmoe.kernels.sampling import native as sampler
from pagedmoe.models.formats import QuantisedFormat
from pagedmoe.models.loading.load import plan_here
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.task import Task
from pagedmoe.models.machine import findings as checked
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.machine.hardware import survey
from pagedmoe.models.parallel.layout import Layout
from pagedmoe.models.trials import attempt, isolation
from pagedmoe.models.trials.arrays import Case, Random
from pagedmoe.models.trials.cpu_kernels import cpu_cases
from pagedmoe.models.trials.routed import expert_layer
from pagedmoe.models.weights.source import open_model
from support import faults
from support.gpu import GPU, interpreted
from support.tiny import write_tiny_model

OPS = {"paged_attention", "flash_attention", "expert_ffn", "expert_forward", "expert_backward", "grouped_matmul"}
OPS |= {"quantised_ffn", "quantised_forward", "quantised_backward"}


def run_check(capsys, *flags):
    status = main(["check", "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


@pytest.fixture(autouse=True)
def findings(tmp_path, monkeypatch):
    monkeypatch.setattr(checked, "cache_folder", lambda: tmp_path)
    return checked.findings_path("cpu")


@pytest.fixture
def no_children(monkeypatch):
    """Cases run here, where a test can replace them."""
    monkeypatch.setattr(isolation, "on_device", lambda function, *arguments: function(*arguments))


def backend_here():
    return plan_here(open_model("granite-3.1-1b-a400m").architecture, Task(ModelOptions())).backend


@pytest.mark.slow
def test_every_kernel_and_the_pager_are_run_and_timed_though_one_crashes(capsys, tmp_path, monkeypatch):
    faults.inject(monkeypatch, tmp_path, paged_attention="crash")
    status, result = run_check(capsys, f"--model={write_tiny_model(tmp_path / 'model', 'kernel_sized')}", "--peers")
    assert (status, result["platform"]) == (1, "cpu")
    assert {kernel["name"] for kernel in result["kernels"]} > OPS | {"pager"}
    for kernel in result["kernels"]:
        crashed = kernel["name"] == "paged_attention"
        assert "signal 11" in kernel["error"] if crashed else kernel["ok"] and kernel["seconds"] > 0
        assert kernel["basis"] == "measured"
    assert backend_here().failed == {"paged_attention"}
    timed = {(peer["job"], peer["maker"]) for peer in result["peers"] if peer["seconds"]}
    assert timed >= set(itertools.product(["experts", "sliding attention"], ["pagedmoe", "XLA"]))
    assert backend_here().link_bytes_per_s == result["link_bytes_per_s"] > 0


@pytest.mark.parametrize("fault", [1.1, float("nan")])
def test_a_wrong_kernel_is_not_used_until_it_passes(fault, capsys, monkeypatch, no_children):
    def check_with(kernel):
        case = Case("paged_attention", "", kernel, lambda x: x, (Random((8, 8)),))
        monkeypatch.setattr(device, "kernel_cases", lambda *_: [case])
        status, result = run_check(capsys, "--model=gemma4-31b")
        return status, result["kernels"][0]["ok"]

    best = backend_here()
    assert check_with(lambda x: x.at[3].multiply(fault * 4)) == (1, False)
    assert "XLA computes paged_attention until `pagedmoe check --model=gemma4-31b` passes" in str(backend_here())
    assert backend_here().module("pagedmoe.kernels.paged_attention").__name__.endswith(".xla")
    assert backend_here().module("pagedmoe.kernels.expert_ffn") is best.module("pagedmoe.kernels.expert_ffn")
    assert check_with(lambda x: x) == (0, True)
    assert backend_here() == best


@pytest.mark.slow
@pytest.mark.parametrize("misread", [None, "top_k", "top_p", "min_p", "adjusted", "positions", "allowed"])
def test_a_sampler_that_misreads_a_setting_is_not_used(misread, capsys, monkeypatch, no_children):
    def choose(logits, settings, *tables, kernel=sampler.choose):
        first_for_all = jnp.broadcast_to(getattr(settings, misread)[:1], getattr(settings, misread).shape)
        return kernel(logits, settings._replace(**{misread: first_for_all}), *tables)

    if misread:
        monkeypatch.setattr(sampler, "choose", choose)
    monkeypatch.setattr(device, "kernel_cases", lambda *given: cpu_cases(given[0], given[2]))
    status, result = run_check(capsys, "--model=qwen3-8b")
    assert {case["name"]: case["ok"] for case in result["kernels"]} == {"linear": True, "sampling": not misread}
    assert (status, backend_here().failed) == ((1, {"sampling"}) if misread else (0, set()))


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        (["expert_ffn", "unpack"], ("pallas-gpu", "kernel", {"expert_ffn", "packing"})),
        (["routed_ffn"], ("pallas-gpu", "kernel", set())),
        (["miss_copy"], ("pallas-gpu", "loop", set())),
        (["pager", "miss_copy"], ("pallas-gpu", "host", set())),
        (["linear"], ("xla", "kernel", set())),
    ],
)
def test_what_takes_a_failed_kernels_place(kernels, expected):
    found = checked.Findings(tuple(checked.Failure(name, "m", "pallas-gpu bfloat16") for name in kernels))
    backend = found.apply(GPU, "bfloat16")
    assert (backend.name, backend.miss_copy, backend.failed) == expected
    assert all(f"{name} failed" in str(backend) for name in kernels)
    assert found.apply(GPU, "float32") == GPU


def test_a_failed_quantised_kernel_costs_only_quantised_runs_theirs():
    found = checked.Findings((checked.Failure("quantised_ffn", "m", "pallas-gpu bfloat16"),))
    backend, architecture = found.apply(GPU, "bfloat16"), open_model("qwen3-30b-a3b").architecture
    assert backend.is_pallas("expert_ffn") and backend.is_pallas("expert_train")
    sizes = Layout(architecture), "bfloat16", backend
    assert not QuantisedFormat("int4").kernels(*sizes, under_lora=False).is_pallas("expert_ffn")
    assert not QuantisedFormat("int8").kernels(*sizes, under_lora=True).is_pallas("expert_train")


def test_processes_take_every_failure_and_the_firsts_measurements(monkeypatch):
    first, second = (
        checked.Findings((checked.Failure(name, "m", "b"),), (), rate) for name, rate in [("a", 1), ("b", 2)]
    )
    monkeypatch.setattr(checked.processes, "gather", lambda own: [first, second, own, first])
    assert checked.Findings().shared() == checked.Findings(first.failures + second.failures, (), 1)


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 2}', '{"plans": [[1, 2]]}', '{"link_bytes_per_s": -1}'])
def test_damaged_findings_are_ignored_with_a_warning(text, findings, caplog):
    findings.parent.mkdir()
    findings.write_text(text)
    assert checked.Findings.read("cpu") == checked.Findings()
    assert "run `pagedmoe check` again" in caplog.text


def test_findings_of_the_first_release_are_read(findings):
    findings.parent.mkdir()
    findings.write_text(
        '{"failures": [{"kernel": "unpack", "model": "m", "build": "b"}], '
        '"plans": [[[1, 8, 32, 512, 1024, 1.0], ["split", 16]]], "link_bytes_per_s": 2e10, "version": 1}'
    )
    plans = ((ExpertLayer(1, 8, 32, 512, 1024), Plan("split", 16)),)
    assert checked.Findings.read("cpu") == checked.Findings((checked.Failure("unpack", "m", "b"),), plans, 2e10)


def test_a_failure_is_kept_if_the_check_is_interrupted(monkeypatch, no_children):
    def cases(*_):
        yield Case("paged_attention", "", lambda x: 2 * x, lambda x: x, (Random((8, 8)),))
        raise KeyboardInterrupt

    monkeypatch.setattr(device, "kernel_cases", cases)
    assert main(["check", "--model=gemma4-31b"]) == 130
    assert backend_here().failed == {"paged_attention"}


@pytest.mark.slow
def test_the_fastest_plan_is_saved_and_later_chosen(tmp_path, monkeypatch, no_children):
    """With the GPU kernels in their interpreter, and a clock by which the plan predicted to be second is fastest."""
    architecture = open_model(str(write_tiny_model(tmp_path, "kernel_sized"))).architecture
    layer = expert_layer(architecture, 1)
    first, second, *_ = rank_plans(layer, "bfloat16", GPU)
    monkeypatch.setattr(device, "choose_backend", lambda *_: GPU)
    monkeypatch.setattr(device, "kernel_cases", lambda *_: [])
    monkeypatch.setattr(device, "ON_CPU", device.ON_CPU._replace(buckets=(1,)))
    monkeypatch.setattr(device, "_PLANS_TRIED", 2)
    monkeypatch.setattr(attempt, "seconds_per_call", lambda _, times=[1.0, 1.0, 2.0, 2.0]: times.pop())
    run = device.DeviceCheck("tiny", architecture, survey(), "bfloat16")
    with interpreted():
        results = list(run.kernels())
    expected = ["routed_ffn", "packed_ffn"] * 2 + ["pager"] * 2
    assert [(result.name, result.error) for result in results] == [(name, None) for name in expected]
    later = checked.Findings.read("cpu").apply(choose_backend("gpu", "9.0", architecture, "bfloat16"), "bfloat16")
    assert choose_plan(layer, "bfloat16", later) == second != first


def test_platforms(capsys):
    assert all(read_platform(name).device_memory > 10**10 for name in config_names("platforms"))
    assert main(["check", "--platform=tpu-v9"]) == 1
    assert "tpu-v6e-8" in capsys.readouterr().err


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("platform", "model"),
    [("tpu-v5p-8", "granite-3.1-1b-a400m"), ("tpu-v6e-8", "qwen3-30b-a3b"), ("gpu-h100-2", "qwen3-30b-a3b")],
)
def test_the_real_compiler_accepts_every_kernel(platform, model, capsys):
    status, result = run_check(capsys, f"--platform={platform}", f"--model={model}")
    assert (status, result["platform"]) == (0, platform), result
    ours = {kernel["name"] for kernel in result["kernels"] if "pagedmoe_" in " ".join(kernel["custom_calls"])}
    assert ours >= OPS
