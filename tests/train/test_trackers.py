"""Weights & Biases offline, and MLflow on local files. Neither reaches a network."""

import importlib.util
import os

import pytest
from etils import epath

from pagedmoe.common.errors import UserError
from pagedmoe.train.reporting import trackers
from support.trackers import offline

ENTRIES = [{"step": 1, "loss": 2.5}, {"step": 1, "eval_loss": 1.5, "eval_samples": [{"answer": "a"}]}]


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    offline(monkeypatch, tmp_path)


def report(name, folder, step, entries):
    tracker = trackers.open_tracker(name, epath.Path(folder), {"learning_rate": 0.25, "steps": 2 + step}, step)
    for entry in entries:
        tracker.add(entry)
    tracker.close()


def test_mlflow_gets_settings_and_figures_and_a_resume_goes_on_in_its_run(tmp_path):
    import mlflow

    report("mlflow", tmp_path, 0, ENTRIES)
    report("mlflow", tmp_path, 1, [{"step": 2, "loss": 0.5}])
    client = mlflow.MlflowClient((tmp_path / "mlruns").as_uri())
    [run] = client.search_runs([client.get_experiment_by_name("pagedmoe").experiment_id])
    assert (run.info.status, run.data.params["learning_rate"], run.data.metrics["eval/loss"]) == (
        "FINISHED",
        "0.25",
        1.5,
    )
    assert [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, "train/loss")] == [(1, 2.5), (2, 0.5)]


@pytest.mark.slow
def test_wandb_gets_settings_and_figures_and_a_resume_keeps_its_id(tmp_path):
    import wandb

    report("wandb", tmp_path, 0, ENTRIES)
    report("wandb", tmp_path, 1, [{"step": 2, "loss": 0.0625}])
    wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{(tmp_path / 'wandb_run.txt').read_text()}"}
    written = b"".join(file.read_bytes() for file in files)
    assert all(word in written for word in (b"learning_rate", b"train/loss", b"2.5", b"eval/loss", b"0.0625"))


def test_a_tracker_that_fails_is_named_and_does_not_stop_the_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trackers._Mlflow, "add", lambda *_: os.stat(tmp_path / "gone"))
    report("mlflow", tmp_path, 0, ENTRIES)
    assert caplog.text.count("mlflow failed") == 1


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pagedmoe\[wandb\]"):
        trackers.require_trackers(["wandb"])
