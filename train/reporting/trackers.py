"""Weights & Biases and MLflow. Each takes its server, account and project from its own environment variables."""

import contextlib
import importlib.util
import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.places import is_url
from ...common.storage import cause_of, explained
from .log import Entry, Reporter, tagged

_PROJECT = "pagedmoe"
_log = logging.getLogger(__name__)


class _Wandb:
    def __init__(self, folder: epath.Path, settings: Mapping[str, Any], known: str | None) -> None:
        import wandb

        self.id = known or uuid.uuid4().hex[:12]
        self._run: Any = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", folder.name),
            dir=os.environ.get("WANDB_DIR", None if is_url(folder) else str(folder)),
            id=self.id,
            resume="allow" if known else None,
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # Its own step cannot go back, as a resumed run's may.

    def add(self, entry: Entry) -> None:
        self._run.log({"step": entry["step"], **tagged(entry)})

    def close(self) -> None:
        self._run.finish()


class _Mlflow:
    def __init__(self, folder: epath.Path, settings: Mapping[str, Any], known: str | None) -> None:
        import mlflow
        from mlflow.entities import Param

        place = None
        if not mlflow.is_tracking_uri_set():
            place = Path("mlruns" if is_url(folder) else folder / "mlruns").resolve().as_uri()
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # Its databases need the full package.
        self._client = client = mlflow.MlflowClient(place)
        if known:
            self.id = known
            client.update_run(known, "RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        self.id = client.create_run(experiment, run_name=folder.name).info.run_id
        client.log_batch(self.id, params=[Param(key, str(x)[:6000]) for key, x in settings.items()])

    def add(self, entry: Entry) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self.id, [Metric(tag, x, now, entry["step"]) for tag, x in tagged(entry).items()])

    def close(self) -> None:
        self._client.set_terminated(self.id)


_TRACKERS = {"wandb": _Wandb, "mlflow": _Mlflow}


class _Forgiving:
    """A tracker that fails is left alone from then on. The run's own log has every figure."""

    def __init__(self, name: str, tracker: Reporter) -> None:
        self._name, self._tracker, self._has_failed = name, tracker, False

    def add(self, entry: Entry) -> None:
        if not self._has_failed:
            with self._warning():
                self._tracker.add(entry)

    def close(self) -> None:
        with self._warning():
            self._tracker.close()

    @contextlib.contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library has its own types.
            self._has_failed = True
            _log.warning("%s failed (%s), and gets no more figures; log.jsonl has all", self._name, cause_of(error))


def require_trackers(names: Sequence[str]) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UserError(f"--report_to={missing[0]} needs that library; install the extra pagedmoe[{missing[0]}]")


def open_tracker(name: str, folder: epath.Path, settings: Mapping[str, Any], step: int) -> Reporter:
    """A run that resumes after `step` goes on in the tracker's run that it began."""
    file, fix = folder / f"{name}_run.txt", f"check its login and address, or leave out --report_to={name}"
    with explained(f"Cannot start {name}", fix):
        tracker = _TRACKERS[name](folder, settings, file.read_text() if step and file.exists() else None)
        file.write_text(tracker.id)
    return _Forgiving(name, tracker)
