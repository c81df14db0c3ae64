"""The package as a user installs it, away from the checkout."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.tiny import write_tiny_model

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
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


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_generate_runs(origin, repository, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python, pip = tmp_path / "env/bin/python", [sys.executable, "-m", "pip"]
    if origin == "wheel":  # With every dependency, which shows that the package declares what it imports.
        run(*pip, "wheel", "--no-deps", repository, cwd=tmp_path)
        requirement = ["--no-compile", "--constraint", ROOT / "constraints.txt", *tmp_path.glob("pagedmoe-*.whl")]
    else:
        requirement = ["--no-deps", f"git+{repository.as_uri()}"]
    run(*pip, "--python", python, "install", *requirement, cwd=tmp_path)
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
    if origin == "wheel":
        for name in ("serve", "finetune", "export", "check"):
            assert "--config" in run(command, name, "--help", cwd=tmp_path)
