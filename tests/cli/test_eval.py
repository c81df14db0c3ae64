"""From rows to a model that is known to be better: held-out rows, the best checkpoint, `eval` and `export --best`."""

import contextlib
import io
import json
import shutil
import types
from pathlib import Path

import pytest
import yaml

from pagedmoe.cli.main import main
from pagedmoe.common.errors import UserError
from pagedmoe.models.lora import run_folder
from pagedmoe.serve.engine import Engine
from pagedmoe.train import evaluate, export, finetune
from support.data_files import write_jsonl
from support.tiny import write_tiny_model
from support.trackers import offline

pytestmark = pytest.mark.slow

ROWS = [
    {"prompt": f"{word} {n}", "completion": label} for word, label in [("cat", "A"), ("hum", "B")] for n in range(16)
]
# It prefers wrong answers, so that the best checkpoint is not the last.
METRIC = "def wrong(answer, expected, row):\n    return answer != row['completion']"
OPTIONS = {"dtype": "float32", "max_length": 32, "batch_size": 4, "steps": 60, "learning_rate": 0.02, "max_tokens": 4}
OPTIONS |= {"eval_fraction": 0.25, "eval_every": 2, "resident_experts": 0.5}  # `eval` will have them resident.


def flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def evaluations(run):
    entries = map(json.loads, Path(run, "log.jsonl").read_text().splitlines())
    return {entry["step"]: entry for entry in entries if "eval_loss" in entry}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "mine.py").write_text(METRIC)
    model, data, run = write_tiny_model(folder / "model", "granite"), write_jsonl(folder, ROWS), folder / "run"
    options = OPTIONS | {"model": model, "metric": f"{folder}/mine.py:wrong"}
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        offline(patch, folder)
        command = ["finetune", f"--data={data}", f"--output_dir={run}", *flags(options)]
        assert main([*command, "--stop_after=2", "--report_to=mlflow"]) == 0
        assert main([*command, "--eval_every=0"]) == 0
    return types.SimpleNamespace(run=run, data=data, options=options, said=said.getvalue(), folder=folder)


def test_a_run_holds_rows_out_answers_them_and_draws_its_curves(project):
    held = [json.loads(line) for line in (project.run / "held_out.jsonl").read_text().splitlines()]
    assert len(held) == 8 and all(row in ROWS for row in held) and "24 examples" in project.said
    found = evaluations(project.run)
    assert {step: entry["eval_exact_match"] for step, entry in found.items()} == {0: 0, 2: 0, 60: 1}
    sample = found[60]["eval_samples"][0]
    assert sample["answer"] == sample["expected"] == held[0]["completion"] and held[0]["prompt"] in sample["prompt"]
    assert "exact_match 100.0%" in project.said and f"-> {sample['answer']!r}" in project.said
    assert (project.run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert list(project.run.glob("mlruns/*/*/metrics/eval/exact_match"))


def test_eval_shows_the_gain_and_agrees_with_the_run(project, tmp_path, capsys):
    adapters = f"--adapter=last={project.run}", f"--adapter={project.run}/best"
    command = ["eval", f"--data={project.run}/held_out.jsonl", *adapters, "--dtype=float32", "--max_tokens=4"]
    assert main([*command, "--json", "--pattern=[AB]", f"--output={tmp_path}/answers.jsonl"]) == 0
    results, logged = json.loads(capsys.readouterr().out)["results"], evaluations(project.run)
    assert [result["name"] for result in results] == ["base", "last", "best"]
    for result, step in zip(results, (0, 60, 2), strict=True):
        assert result["loss"] == pytest.approx(logged[step]["eval_loss"], rel=1e-4)
        assert result["exact_match"] == logged[step]["eval_exact_match"]
    assert results[1]["pattern_match"] == 1 and results[1]["change_intervals"]["exact_match"][0] > 0
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert len(answers) == 24 and all(x["answer"] == x["row"]["completion"] for x in answers if x["name"] == "last")
    assert main(command) == 0
    assert "100.0% (67.6% to 100.0%)" in (text := capsys.readouterr().out) and "+100.0%" in text
    rows = [answer["row"] for answer in answers[:8]]
    named = {"last": project.run, "best": project.run / "best"}
    in_python = evaluate(rows, named, dtype="float32", max_tokens=4, pattern="[AB]")
    assert json.loads(json.dumps([result.to_dict() for result in in_python])) == results


def test_export_takes_the_last_checkpoint_unless_asked_for_the_best(project, tmp_path):
    assert main(["export", f"--checkpoint={project.run}", f"--output_dir={tmp_path}/best", "--best"]) == 0
    export(project.run, tmp_path / "usual")
    for step in 2, 60:
        export(project.run / f"checkpoints/{step}", tmp_path / str(step))
    factors = {x.name: (x / "adapter_model.safetensors").read_bytes() for x in tmp_path.iterdir()}
    assert factors["best"] == factors["2"] != factors["60"] == factors["usual"]
    assert (tmp_path / "best/tokenizer.json").read_bytes() == (project.folder / "model/tokenizer.json").read_bytes()
    _, header, card = (tmp_path / "best/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["library_name"] == "peft" and str(project.folder) not in card
    assert "| step | 2 of 60 |" in card and "| exact_match | 0 |" in card and "| data | data.jsonl |" in card
    with pytest.raises(UserError, match="no best checkpoint"):
        export(tmp_path / "usual", tmp_path / "other", best=True)


def test_python_resumes_from_rows_in_memory_and_another_measure_picks_anew(project, tmp_path, caplog):
    run, steps = shutil.copytree(project.run, tmp_path / "run"), []
    shutil.rmtree(run / "checkpoints/60")
    options = project.options | {"metric": None, "eval_every": 0}
    done = finetune(ROWS, run, on_step=lambda entry: steps.append(entry["step"]), **options)
    assert steps == list(range(3, 61)) and done.log[-1]["eval_loss"] == evaluations(project.run)[60]["eval_loss"]
    assert "chosen in another way" in caplog.text and [x.name for x in run.glob("best/checkpoints/*")] == ["60"]
    assert run_folder.read_record(run_folder.find_checkpoint(done.best)).evaluation["exact_match"] == 1


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--adapter=base={run}", "write --adapter=NAME="),
        ("--output={data}", "the data itself"),
        ("--output={data}/answers.jsonl", "Cannot write --output"),
        ("--max_length=5000", "at most 4096"),
        ("--eval_answers=0 --pattern=a", "no answer to score"),
        ("--data={data},weight=2", "leave weight= out"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(flag, words, project, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "load", lambda *_: pytest.fail("the model was loaded"))
    more = flag.format(run=project.run, data=project.data).split()
    assert main(["eval", f"--data={project.data}", f"--model={project.options['model']}", *more]) == 1
    assert words in capsys.readouterr().err


def test_python_names_a_wrong_argument(project, tmp_path):
    with pytest.raises(TypeError, match="did you mean 'learning_rate'"):
        finetune(ROWS, tmp_path, learning_rat=1)
    with pytest.raises(UserError, match="steps is 'many'"):
        finetune(ROWS, tmp_path, steps="many")
    with pytest.raises(UserError, match="--best_by=accuracy is not measured"):
        finetune(ROWS, tmp_path, best_by="accuracy", **project.options)


def test_the_notebook_runs(project, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    source = Path(__file__).parents[2]
    notebook = nbformat.read(source / "examples/tickets.ipynb", 4)
    [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source += f"\nSOURCE, MODEL = {str(source)!r}, dict(model={str(project.options['model'])!r}, dtype='float32')"
    cell.source += "\nTRAINING |= dict(steps=2, max_length=256, learning_rate=0.02)"
    for name in "PAGEDMOE_CACHE", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    said = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert all(words in said for words in ("step 2: loss", "base: loss", "tuned: loss", "answer: "))
    assert (tmp_path / "runs/tickets-peft/README.md").exists()
