"""The package as a user installs it, away from the checkout."""

import ast
import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from pagedmoe.compare.planner.calibration import calibrate
from pagedmoe.compare.platforms import read_platform
from pagedmoe.compare.results import read_result
from support import optimiser
from support.tiny import write_tiny_model

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]


def run(*command, cwd, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree, so that what is not committed yet is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit --message=Test"):
        run("git", *command.split(), cwd=folder)
    return folder


def environment(folder, *requirements):
    """Its Python. Only the package's own bounds choose the versions, as they do for a user."""
    venv.create(folder, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *requirements, cwd=folder)
    return folder / "bin/python"


@pytest.mark.parametrize("origin", ["folder", "git"])
def test_generate_runs(origin, repository, tmp_path):
    # With every dependency once, which shows that the package declares what it imports.
    requirements = ["--no-compile", repository] if origin == "folder" else ["--no-deps", f"git+{repository.as_uri()}"]
    python = environment(tmp_path / "env", *requirements)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    if origin == "git":
        (packages / "dependencies.pth").write_text(site.getsitepackages()[0])

    sources = {
        path.relative_to(repository)
        for path in repository.glob("*/**/*")
        if path.suffix in (".py", ".cc", ".h", ".yaml")
    }
    wanted = {path for path in sources if path.parts[0] not in ("tests", "benchmarks", "build", "examples")}
    assert {path for path in wanted if not (packages / "pagedmoe" / path).exists()} == set()
    assert not (packages / "kernels").exists()

    command, model = tmp_path / "env/bin/pagedmoe", write_tiny_model(tmp_path / "model", "kernel_sized")
    flags = f"--model={model}", "--prompt=Hi", "--max_tokens=3", "--ignore_eos", "--resident_experts=0.5", "--json"
    assert len(json.loads(run(command, "generate", *flags, cwd=tmp_path))["token_ids"]) == 3
    assert str(packages) in run(python, "-c", "import pagedmoe.serve as s; print(s.__file__)", cwd=tmp_path)
    if origin == "folder":
        for name in ("serve", "finetune", "export", "check"):
            assert "--config" in run(command, name, "--help", cwd=tmp_path)


@pytest.fixture(scope="module")
def oldest(repository, tmp_path_factory):
    """Runs Python with the oldest JAX that is supported, on a checkout that is not installed and with no network."""
    folder = tmp_path_factory.mktemp("oldest")
    python = environment(folder / "env", "--no-deps", "jax==0.11.2", "jaxlib==0.11.2")
    (packages,) = folder.glob("env/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    (folder / "pagedmoe").symlink_to(repository)
    variables = {"PYTHONPATH": f"{folder}:{ROOT / 'tests'}", "HF_HUB_OFFLINE": 1, "PIP_NO_INDEX": 1}
    variables["XLA_FLAGS"] = optimiser.users_flags()  # Its models take longer to run than to compile.
    return lambda *arguments: run(python, "-P", *arguments, cwd=folder, **variables)


def test_the_acceptance_run_passes_on_the_oldest_jax(oldest, tmp_path):
    record = json.loads(oldest("-m", "pagedmoe.cli.main", "check", "--full", f"--output_dir={tmp_path}", "--json"))
    others = {stage["name"]: stage["reason"] for stage in record["stages"] if stage["status"] != "passed"}
    assert record["machine"]["jax"] == "0.11.2"
    assert others == {"pinned_memory": "It needs a GPU", "sanitizer": "It needs a GPU"}
    figures = {stage["name"]: stage["figures"] for stage in record["stages"]}
    assert 0 < figures["serving_paged"]["miss_rate"] < figures["serving_static_offload"]["miss_rate"]
    results = list(map(read_result, (tmp_path / "results").iterdir()))
    calibration = calibrate(results, read_platform("cpu"))
    assert len(results) == len(calibration.used) == 4, calibration.left_out


@pytest.mark.parametrize("platform", ["gpu-h100-1", "gpu-rtx3090", "tpu-v6e-8"])
def test_the_oldest_jax_lowers_the_same_kernels(platform, oldest):
    given = platform, "granite-3.1-1b-a400m", "qwen3.8-flash-next"
    program = f"from support.lowered import lower_cases; print(lower_cases(*{given}))"
    version, found = ast.literal_eval(oldest("-c", program))
    assert version == "0.11.2"
    assert {("routed_ffn", None), ("quantised_ffn", "int4"), ("quantised_backward", "int8")} < set(found)
    assert "pagedmoe_delta_rule" in str(found["delta_rule", None])
    assert (("indexed_attention", None) in found) == platform.startswith("gpu")
    passes = ("delta_forward", "delta_backward") if platform.startswith("tpu") else ("sweep_onward", "sweep_back")
    assert {f"pagedmoe_{name}" for name in passes} <= set(found["delta_training", None])
    assert all("pagedmoe_" in str(kernels) for (name, _), kernels in found.items() if name != "miss_copy")


def test_check_starts_without_the_servers_and_the_trainers_libraries(tmp_path):
    absent = ["pydantic", "fastapi", "starlette", "uvicorn", "llguidance", "tensorboardX", "grain"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import pagedmoe.cli.check, pagedmoe.cli.generate"
    )
    assert run(sys.executable, "-P", "-c", program, cwd=tmp_path) == ""


@pytest.mark.parametrize(
    ("gpus", "extra"),
    [("580.65.06, 12.0", "[cuda]"), ("550.54.15, 8.6", "[cuda12]"), ("580.65.06, 7.0\n580.65.06, 8.0", "[cuda12]")],
)
def test_run_chooses_cuda_by_the_driver(gpus, extra, tmp_path):
    for name in ("run", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    programs = {"bin/nvidia-smi": f"echo '{gpus}'", ".venv/bin/python": 'echo "$@" >>calls', ".venv/bin/pagedmoe": ""}
    for name, body in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    run("./run", "help", cwd=tmp_path, PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}", PAGEDMOE_ACCELERATOR="")
    assert (tmp_path / "calls").read_text().endswith(f"{tmp_path}{extra}\n")
