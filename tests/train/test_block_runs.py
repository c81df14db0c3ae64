"""`finetune --tune=blocks`, and the commands that take its run, as a user runs them."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from pagedmoe.cli.main import main
from pagedmoe.common.errors import UserError
from pagedmoe.models.lora import run_folder
from pagedmoe.models.lora.files import read_adapter
from pagedmoe.models.tuned.source import open_model_or_run
from pagedmoe.models.weights.identity import Identity
from pagedmoe.train import evaluate, export, finetune
from support.bucket import mock_bucket
from support.mock_server import mock_server
from support.tiny import tiny_model, write_checkpoint, write_tiny_model
from support.tiny_training import PAIRS

ROWS = [{"prompt": f"{n} + {n}", "completion": f"It is {2 * n}."} for n in range(7)]
OPTIONS = {"tune": "blocks", "block_steps": 3, "steps": 11, "max_length": 48, "learning_rate": 0.003}


class Project:
    def __init__(self, folder):
        self.model, self.data = write_tiny_model(folder / "model", "granite"), folder / "data.jsonl"
        self.data.write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
        self.whole, self.source = folder / "whole", (self.model / "model.safetensors").read_bytes()

    def arguments(self, output_dir, *more):
        flags = {"model": self.model, "data": self.data, "output_dir": output_dir, **OPTIONS}
        return ["finetune", *(f"--{name}={value}" for name, value in flags.items()), *more]


def record(run, step=None):
    return run_folder.read_record(run_folder.find_checkpoint(f"{run}/checkpoints/{step}" if step else str(run)))


def logged(run, name):
    entries = map(json.loads, Path(run, "log.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if name in entry]


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err.splitlines()[-1]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    held_out = f"--eval_data={project.data}", "--eval_every=6", "--eval_answers=2", "--max_tokens=2"
    assert main(project.arguments(project.whole, *held_out, "--checkpoint_every=2", "--resident_experts=0.5")) == 0
    return project


def test_a_run_learns_in_turns_and_leaves_its_model_as_it_was(project):
    assert (
        logged(project.whole, "block")
        == [x for x in ("layer 1", "layer 0", "embedding") for _ in range(3)] + ["layer 1"] * 2
    )
    first, middle, last = logged(project.whole, "eval_loss")
    assert first > middle > last and len(logged(project.whole, "eval_samples")) == 3
    assert (project.model / "model.safetensors").read_bytes() == project.source


def test_a_checkpoint_writes_only_the_units_that_changed(project):
    before, after = (record(project.whole, step).weights for step in (10, 11))
    assert [unit for unit in after if after[unit] != before[unit]] == ["1"] and len(after) == 3
    kept = [record(project.whole, 8), record(project.whole, 10), record(project.whole), record(project.whole / "best")]
    names = {name for one in kept for name in one.weights.values()}
    assert {file.name for file in (project.whole / "weights").iterdir()} == names


@pytest.mark.slow
def test_a_run_that_is_killed_within_a_turn_resumes_to_the_same_bits(project, tmp_path):
    script = f"""import os, signal, sys
from pagedmoe.cli.main import main
from pagedmoe.train.checkpoints import Saver
save = Saver.save
Saver.save = lambda own, *given: os.kill(os.getpid(), signal.SIGKILL) if given[0].step == 8 else save(own, *given)
main({project.arguments(tmp_path, "--checkpoint_every=4")})"""
    assert subprocess.run([sys.executable, "-P", "-c", script], check=False).returncode == -signal.SIGKILL
    assert record(tmp_path).step == 4 and main(project.arguments(tmp_path, "--stop_after=9")) == 0
    assert not (tmp_path / "checkpoints/9/optimiser").exists(), "A turn has ended"
    assert main(project.arguments(tmp_path, "--resident_experts=0.25")) == 0
    assert record(tmp_path).weights == record(project.whole).weights
    assert logged(tmp_path, "loss") == logged(project.whole, "loss")


@pytest.mark.slow
def test_dpo_keeps_the_untuned_model_as_its_reference_across_a_resume(project, tmp_path):
    options = OPTIONS | {"model": project.model, "objective": "dpo", "raw": True, "steps": 3, "block_layers": 2}
    whole = finetune(PAIRS, tmp_path / "whole", **options)
    margins = [entry["margin"] for entry in whole.log]
    assert margins[0] == 0 < margins[1] < margins[2] and whole.log[0]["block"] == "layers 0-1"
    finetune(PAIRS, tmp_path / "cut", stop_after=2, **options)
    assert record(finetune(PAIRS, tmp_path / "cut", **options).output_dir).weights == record(whole.output_dir).weights


@pytest.mark.slow
def test_eval_and_generate_take_the_run_as_they_take_its_export(project, tmp_path, capsys):
    base, tuned = evaluate(project.data, project.whole, eval_answers=0)
    assert [base.loss, tuned.loss] == pytest.approx(logged(project.whole, "eval_loss")[::2], rel=0.01)
    assert tuned.changes["loss"] == pytest.approx(tuned.loss - base.loss)
    answers = []
    for flag in (
        f"--model={export(project.whole, tmp_path)}",
        f"--model={project.whole}",
        f"--adapter={project.whole}",
    ):
        assert main(["generate", flag, "--prompt=2 + 2", "--max_tokens=3", "--json"]) == 0
        answers.append(json.loads(capsys.readouterr().out)["logprobs"])
    assert answers[0] == answers[1] == answers[2]


def test_a_run_opens_from_a_bucket(project, monkeypatch):
    bucket = mock_bucket(monkeypatch)
    bucket.put(str(project.whole), "gs://bucket/run", recursive=True)
    assert Identity.of(open_model_or_run("gs://bucket/run")) == Identity.of(open_model_or_run(str(project.whole)))


@pytest.fixture(scope="module")
def chain(project):
    """Blocks on the best checkpoint of a copy of the run, and LoRA on that. Each is moved, and the copy is lost."""
    first, folder = shutil.copytree(project.whole, project.whole.with_name("first")), project.whole.parent
    finetune(project.data, folder / "second", **OPTIONS | {"model": first / "best", "steps": 1})
    finetune(project.data, folder / "third", model=folder / "second", steps=2, max_length=48, learning_rate=0.01)
    shutil.rmtree(first)
    return str((folder / "second").rename(folder / "blocks")), str((folder / "third").rename(folder / "lora"))


@pytest.mark.slow
def test_a_run_keeps_all_the_tuned_weights_that_it_began_from(project, chain, tmp_path):
    blocks, lora = chain
    kept = open_model_or_run(record(lora).base.name)
    assert kept.tuning.base.tuning is None and len(kept.tuned_weights) == 3
    assert Identity.of(kept) == Identity.of(open_model_or_run(blocks)) == record(lora).model
    moved = shutil.copytree(project.model, tmp_path / "moved")
    assert Identity.of(open_model_or_run(str(export(blocks, tmp_path / "out", model=moved)))) == record(lora).model


@pytest.mark.slow
def test_eval_puts_an_adapter_on_its_own_run_and_another_model_gets_a_warning(project, chain, tmp_path, caplog):
    (blocks, lora), for_peft = chain, str(export(chain[1], tmp_path))
    _, alone = evaluate(project.data, lora, eval_answers=0)
    _, tuned, *beside = evaluate(project.data, [blocks, lora, for_peft], eval_answers=0)
    assert [each.loss for each in beside] == [alone.loss] * 2 and alone.loss < tuned.loss
    with pytest.raises(UserError, match="trained on none of the models"):
        evaluate(project.data, [project.whole, lora], eval_answers=0)
    assert "not on" not in caplog.text
    for path in (lora, for_peft):
        read_adapter(path, open_model_or_run(str(project.model)))
        assert f"{path} was trained on {record(lora).base.name}, not on {project.model}" in caplog.text


@pytest.mark.slow
def test_a_best_checkpoint_is_not_left_on_another_runs_weights(project, chain, tmp_path):
    run = shutil.copytree(chain[0], tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    shutil.copytree(project.whole / "best", run / "best")
    with pytest.raises(UserError, match="best checkpoint of a run on another model"):
        finetune(project.data, run, **OPTIONS | {"model": chain[0]})
    assert record(run / "base").weights == record(project.whole / "best").weights


def test_an_export_has_the_files_of_the_model_and_the_weights_of_the_run(project, tmp_path):
    assert main(["export", f"--checkpoint={project.whole}", f"--output_dir={tmp_path}"]) == 0
    first, tuned = (safetensors.numpy.load_file(folder / "model.safetensors") for folder in (project.model, tmp_path))
    assert {name: x.shape for name, x in tuned.items()} == {name: x.shape for name, x in first.items()}
    assert all(0 < np.abs(tuned[name].astype("f4") - first[name]).max() < 0.05 for name in first)
    assert Identity.of(open_model_or_run(str(tmp_path))) == Identity.of(open_model_or_run(str(project.whole)))
    assert "tuned by blocks" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
def test_a_float32_run_is_not_rounded_in_silence(project, tmp_path, capsys, caplog):
    config, tensors = tiny_model("llama")
    model, run = write_checkpoint(tmp_path / "model", config | {"torch_dtype": "bfloat16"}, tensors), tmp_path / "run"
    assert main(project.arguments(run, f"--model={model}", "--dtype=float32", "--steps=1")) == 0
    out, err = capsys.readouterr()
    assert f"Give --model={run} --dtype=float32 to" in out and "consider more steps" in err
    exported = json.loads(Path(export(run, tmp_path / "export"), "config.json").read_text())
    assert exported == config | {"torch_dtype": "float32"}
    assert main(["generate", f"--model={run}", "--prompt=", "--raw", "--max_tokens=1"]) == 0
    assert "was tuned in float32, and rounding it to bfloat16 loses" in caplog.text


def test_bench_takes_the_tokenizer_of_a_run_that_a_server_has(project, tmp_path):
    (tmp_path / "chat.yaml").write_text("input_len: 40\noutput_len: 1\nnum_prompts: 1\nrepeats: 1")
    with mock_server() as server:
        flags = f"--model={project.whole}", f"--workload={tmp_path}/chat.yaml", f"--base_url={server.url}"
        assert main(["bench", *flags]) == 0
    assert len(server.bodies[-1]["prompt"].encode()) == 39


def test_a_damaged_run_or_another_model_is_refused(project, tmp_path):
    config, tensors = tiny_model("granite")
    other = write_checkpoint(tmp_path / "other", config, {name: 2 * values for name, values in tensors.items()})
    with pytest.raises(UserError, match=r"is not the model that .* was tuned from: it has other weights"):
        export(project.whole, tmp_path / "out", model=other)
    run = shutil.copytree(project.whole, tmp_path / "run")
    file = run / "weights" / record(run).weights["0"]
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(UserError, match="do not match their checksum"):
        export(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--expert_dtype=int8", "cannot train quantised weights, since rounding them again would lose the updates"),
        ("--weight_dtype=int4", "leave out --weight_dtype, or use --tune=lora"),
        ("--block_layers=3", "use at most 2"),
        ("--block_steps=0", "at least 1"),
        ("--block_steps=4", "holds a run with --block_steps=3"),
        ("--tune=lora", "--block_steps is for --tune=blocks"),
    ],
)
def test_what_cannot_be_trained_is_refused(project, capsys, flag, words):
    assert words in refusal(capsys, *project.arguments(project.whole, flag))


def test_a_run_cannot_be_served_beside_an_adapter(project, capsys):
    both = f"--adapter=one={project.whole}", f"--adapter=two={project.whole}/best"
    assert "holds a whole tuned model" in refusal(capsys, "serve", *both, "--port=0")


def test_plan_sets_blocks_beside_lora(capsys):
    assert main(["plan", "--model=qwen3-30b-a3b", "--platform=gpu-rtx4090", "--tune=blocks", "--json"]) == 0
    blocks = json.loads(capsys.readouterr().out)
    layer = 128 * 3 * 768 * 2048  # Its experts' weights, each with a float32 copy and two moments.
    assert blocks["fits"] and 12 * layer < blocks["memory"]["optimiser"] < 13 * layer
    assert blocks["lora"]["memory"]["optimiser"] < blocks["memory"]["optimiser"]
    assert blocks["lora"]["cost"]["job"] > 0
