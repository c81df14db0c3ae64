"""Fine-tuning on quantised experts as a user runs it, and what becomes of the adapter."""

import json
import shutil

import pytest

from pagedmoe.cli.main import main
from pagedmoe.models.lora.files import read_adapter
from pagedmoe.models.weights.source import open_model
from pagedmoe.models.weights.weight_formats import WeightFormats
from support.adapters import write_tiny_adapter
from support.tiny import write_tiny_model

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"{n} + {n}", "completion": f"It is {2 * n}."} for n in range(2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    write_tiny_model(folder / "model", "granite")
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    assert finetune(folder, folder / "run", "--expert_dtype=int4", "--resident_experts=0.3") == 0
    return folder


def finetune(folder, output_dir, *more):
    flags = "--dtype=float32 --max_length=48 --steps=60 --learning_rate=0.05 --lora_targets=attention,experts"
    paths = f"--model={folder / 'model'}", f"--data={folder / 'data.jsonl'}", f"--output_dir={output_dir}"
    return main(["finetune", *paths, *flags.split(), *more])


def test_the_adapter_is_learnt_and_says_when_the_experts_are_others(folder, capsys, caplog):
    losses = [json.loads(line)["loss"] for line in (folder / "run/log.jsonl").read_text().splitlines()]
    assert losses[-1] < 0.7 * losses[0]
    flags = "generate", f"--adapter={folder / 'run'}", "--prompt=1 + 1", "--dtype=float32", "--max_tokens=1"
    assert main([*flags, "--expert_dtype=int4"]) == 0
    assert "experts   int4" in capsys.readouterr().err and "was trained on" not in caplog.text
    assert main(list(flags)) == 0
    assert "was trained on int4 experts, but these are unquantised" in caplog.text


def test_exports_keep_the_format_or_say_that_they_do_not(folder, tmp_path, capsys):
    source, export = open_model(str(folder / "model")), ("export", f"--checkpoint={folder / 'run'}")
    assert main([*export, f"--output_dir={tmp_path / 'peft'}"]) == 0
    assert read_adapter(str(tmp_path / "peft"), source).formats == WeightFormats(expert_dtype="int4")
    assert read_adapter(str(write_tiny_adapter(tmp_path / "other", "granite")), source).formats is None
    assert main([*export, f"--output_dir={tmp_path / 'merged'}", "--merge"]) == 0
    assert "trained on int4 experts, but is merged into unquantised" in capsys.readouterr().err


def test_a_run_resumes_only_in_its_format(folder, capsys):
    assert finetune(folder, folder / "run", "--expert_dtype=int8") == 1
    assert "a run with --expert_dtype=int4, but this command has --expert_dtype=int8" in capsys.readouterr().err


def test_a_run_that_records_no_format_is_unquantised(folder, tmp_path, capsys, caplog):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    for file in run.glob("checkpoints/*/record/metadata"):
        record = json.loads(file.read_text())
        del (
            record["settings"]["expert_dtype"],
            record["settings"]["weight_dtype"],
            record["encodings"],
            record["checksums"],
        )
        file.write_text(json.dumps(record))
    read_adapter(str(run), open_model(str(folder / "model"))).warn_of_other_format(WeightFormats(expert_dtype="int8"))
    assert "trained on unquantised experts, but these are int8" in caplog.text
    assert finetune(folder, run, "--expert_dtype=int4") == 1
    assert "a run with no --expert_dtype" in capsys.readouterr().err
    assert finetune(folder, run) == 0
