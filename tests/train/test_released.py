"""What the first release stored still opens. `fixtures/make_released.py` made it, with that release."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from pagedmoe.cli.main import main
from pagedmoe.models.lora.run_folder import find_checkpoint, read_record
from support.adapters import change_probes
from support.tiny import FIXTURES, tiny_model, write_tiny_model

MODEL = "tiny-granite"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The release recorded an absolute path, which the fixture leaves to be filled in."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(FIXTURES / "released.tar.gz") as archive:
        archive.extractall(filter="data")
    model = write_tiny_model(tmp_path / MODEL, "granite")
    for file in map(Path, ["run/settings.json", "run/checkpoints/2/record/metadata", "peft/adapter_config.json"]):
        file.write_text(file.read_text().replace(MODEL, str(model)))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("stored", ["run", "peft"])
def test_it_exports_and_merges_as_it_did(stored, expected):
    assert main(["export", f"--checkpoint={stored}", "--output_dir=again"]) == 0
    now, then = ({file.name: file.read_bytes() for file in Path(name).iterdir()} for name in ("again", "peft"))
    assert now.items() >= then.items() and {"README.md", "tokenizer.json"} <= now.keys()
    assert main(["export", f"--checkpoint={stored}", "--output_dir=merged", "--merge"]) == 0
    changes = change_probes(tiny_model("granite")[1], load_file("merged/model.safetensors"))
    assert changes and changes == pytest.approx(expected["merged"], abs=1e-6)


@pytest.mark.slow
def test_a_run_resumes_to_the_same_losses_and_from_then_on_knows_its_model(expected, capsys):
    resume, moved = ["finetune", "--config=run/settings.json", "--stop_after=4"], shutil.copytree(MODEL, "moved")
    assert main([*resume, f"--model={moved}"]) == 1
    assert "holds a run with --model=" in capsys.readouterr().err
    assert main(resume) == 0
    losses = [json.loads(line)["loss"] for line in Path("run/log.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(expected["losses"], rel=1e-5)
    assert read_record(find_checkpoint("run")).model.weights
    assert main([*resume, f"--model={moved}"]) == 0
