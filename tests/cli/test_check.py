import json

import pytest

from pagedmoe.cli.main import main
from pagedmoe.compare import check
from pagedmoe.compare.platforms import read_platform
from pagedmoe.configs import config_names
from support.tiny import write_tiny_model

OPS = {"paged_attention", "flash_attention", "expert_ffn", "expert_forward", "expert_backward", "grouped_matmul"}


def run_check(capsys, *flags):
    status = main(["check", "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_every_kernel_is_run_and_timed(capsys, tmp_path):
    status, result = run_check(capsys, f"--model={write_tiny_model(tmp_path, 'kernel_sized')}")
    assert (status, result["platform"]) == (0, "cpu")
    assert {kernel["name"] for kernel in result["kernels"]} > OPS
    assert all(kernel["ok"] and kernel["seconds"] > 0 and kernel["basis"] == "measured" for kernel in result["kernels"])


@pytest.mark.parametrize("fault", [1.1, float("nan")])
def test_a_wrong_kernel_fails(fault, capsys, monkeypatch):
    case = check.Case("faulty", "", lambda x: x.at[3].multiply(fault * 4), lambda x: x, (check.Random((8, 8)),))
    monkeypatch.setattr(check, "kernel_cases", lambda *_: [case])
    status, result = run_check(capsys, "--model=mixtral-8x7b")
    assert (status, result["kernels"][0]["ok"]) == (1, False)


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
