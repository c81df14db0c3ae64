import itertools
import json

import jax
import pytest

from pagedmoe.cli.main import main
from pagedmoe.compare import check
from pagedmoe.compare.arrays import Random
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.tuning import device
from pagedmoe.compare.tuning.contest import expert_job
from pagedmoe.configs import config_names
from pagedmoe.kernels.expert_ffn.routed import choose_plan, rank_plans
from pagedmoe.models import checked
from pagedmoe.models.backends import choose_backend, quantised_backend
from pagedmoe.models.loading import ModelOptions, local_target
from pagedmoe.models.source import open_model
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
    return checked.findings_path(jax.devices()[0])


def backend_here():
    return choose_backend("cpu", "", open_model("mixtral-8x7b").architecture, "bfloat16", jax.devices()[0])


@pytest.mark.slow
def test_every_kernel_and_the_pager_are_run_and_timed_beside_the_peers(capsys, tmp_path):
    status, result = run_check(capsys, f"--model={write_tiny_model(tmp_path, 'kernel_sized')}", "--peers")
    assert (status, result["platform"]) == (0, "cpu")
    assert {kernel["name"] for kernel in result["kernels"]} > OPS | {"pager"}
    assert all(kernel["ok"] and kernel["seconds"] > 0 and kernel["basis"] == "measured" for kernel in result["kernels"])
    timed = {(peer["job"], peer["maker"]) for peer in result["peers"] if peer["seconds"]}
    assert timed >= set(itertools.product(["experts", "sliding attention"], ["pagedmoe", "XLA"]))
    assert backend_here().link_bytes_per_s == result["link_bytes_per_s"] > 0


@pytest.mark.parametrize("fault", [1.1, float("nan")])
def test_a_wrong_kernel_is_not_used_until_it_passes(fault, capsys, monkeypatch):
    def check_with(kernel):
        case = check.Case("paged_attention", "", kernel, lambda x: x, (Random((8, 8)),))
        monkeypatch.setattr(device, "kernel_cases", lambda *_: [case])
        status, result = run_check(capsys, "--model=gemma4-31b")
        return status, result["kernels"][0]["ok"]

    best = backend_here()
    assert check_with(lambda x: x.at[3].multiply(fault * 4)) == (1, False)
    assert "paged_attention failed `pagedmoe check --model=gemma4-31b`" in str(backend_here())
    assert backend_here().module("pagedmoe.kernels.paged_attention").__name__.endswith(".cpu")
    assert backend_here().module("pagedmoe.kernels.expert_ffn") is best.module("pagedmoe.kernels.expert_ffn")
    assert check_with(lambda x: x) == (0, True)
    assert backend_here() == best


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        (["routed_ffn", "unpack"], ("pallas-gpu", "kernel", {"expert_ffn", "packing"})),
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
    assert not quantised_backend(backend, architecture, "bfloat16", "int4").is_pallas("expert_ffn")
    assert not quantised_backend(backend, architecture, "bfloat16", "int8", under_lora=True).is_pallas("expert_train")


def test_processes_take_every_failure_and_the_firsts_measurements(monkeypatch):
    first, second = (
        checked.Findings((checked.Failure(name, "m", "b"),), (), rate) for name, rate in [("a", 1), ("b", 2)]
    )
    monkeypatch.setattr(checked.processes, "gather", lambda own: [first, second, own, first])
    assert checked.Findings.shared(jax.devices()[0]) == checked.Findings(first.failures + second.failures, (), 1)


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 2}', '{"plans": [[1, 2]]}', '{"link_bytes_per_s": -1}'])
def test_damaged_findings_are_ignored_with_a_warning(text, findings, caplog):
    findings.parent.mkdir()
    findings.write_text(text)
    assert checked.Findings.read(jax.devices()[0]) == checked.Findings()
    assert "run `pagedmoe check` again" in caplog.text


@pytest.mark.slow
def test_the_fastest_plan_is_saved_and_later_chosen(tmp_path, monkeypatch):
    """With the GPU kernels in their interpreter, and a clock by which the plan predicted to be second is fastest."""
    architecture = open_model(str(write_tiny_model(tmp_path, "kernel_sized"))).architecture
    layer = expert_job(architecture, 1).layer
    first, second, *_ = rank_plans(layer, "bfloat16", GPU)
    monkeypatch.setattr(device, "choose_backend", lambda *_: GPU)
    monkeypatch.setattr(device, "kernel_cases", lambda *_: [])
    monkeypatch.setattr(device, "ON_CPU", device.ON_CPU._replace(buckets=(1,)))
    monkeypatch.setattr(device, "_PLANS_TRIED", 2)
    monkeypatch.setattr(check, "seconds_per_call", lambda _, times=[1.0, 2.0]: times.pop())
    run = device.DeviceCheck("tiny", architecture, local_target(architecture, ModelOptions()))
    with interpreted():
        results = list(run.kernels())
    assert [(result.name, result.error) for result in results] == [("routed_ffn", None)] * 2 + [("pager", None)]
    run.save()
    later = choose_backend("gpu", "9.0", architecture, "bfloat16", jax.devices()[0])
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
