"""Taking `--output_dir` for a run, without harm to what is there."""

import contextlib
import json
from collections.abc import Iterator, Mapping

import filelock

from ..common.errors import UserError
from ..common.places import is_url
from ..common.storage import explained
from ..models.lora import run_folder
from ..models.lora.peft_config import CONFIG_FILE
from ..models.lora.run_folder import BASE, BEST, CHECKPOINTS, SETTINGS_FILE, write_file
from ..models.tuned.files import WEIGHTS
from ..models.tuned.source import keep_as_base
from .job import TrainingJob
from .reporting.log import LOG_FILE

HELD_OUT_FILE = "held_out.jsonl"


@contextlib.contextmanager
def claimed(job: TrainingJob) -> Iterator[None]:
    """Makes the folder and writes the settings. No other run can use a local folder until this ends."""
    folder, where = job.folder, job.options.output_dir
    with contextlib.ExitStack() as stack:
        with explained(f"Cannot write to --output_dir={where}", "check its free space and your access"):
            if job.checkpoint is None:
                _refuse_other_files(job)
                _refuse_other_best(job)
            folder.mkdir(parents=True, exist_ok=True)
            if not is_url(folder):
                try:
                    stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
                except filelock.Timeout as error:
                    raise UserError(
                        f"Another run is writing to {where}; stop it, or use another --output_dir"
                    ) from error
            if run_folder.last_checkpoint(folder) != job.checkpoint:
                raise UserError(f"Another run has just saved a checkpoint in {where}; run this command again")
            write_file(folder / SETTINGS_FILE, f"{json.dumps(job.settings(), indent=1)}\n".encode())
            _write_held_out(job)
            _keep_base(job)
        yield


def _kept_weights(job: TrainingJob) -> Mapping[str, str]:
    kept = run_folder.kept_base(job.folder)
    return (kept and run_folder.read_record(kept).weights) or {}


def _refuse_other_best(job: TrainingJob) -> None:
    """A run that ended before its first checkpoint may have left a best one, which needs the weights in `base`."""
    if _kept_weights(job) != job.source.tuned_weights and run_folder.last_checkpoint(job.folder / BEST):
        raise UserError(
            f"{job.options.output_dir} holds the best checkpoint of a run on another model; give that run's --model, "
            "or another --output_dir"
        )


def _keep_base(job: TrainingJob) -> None:
    """A run of blocks that is this one's model may go on, and delete the checkpoint that this one needs."""
    kept = _kept_weights(job)
    if kept == job.source.tuned_weights or (kept and job.checkpoint):
        return
    if kept:  # By a run that ended before its first checkpoint.
        (job.folder / BASE).rmtree()
    if job.source.tuning:
        keep_as_base(job.source, job.folder)


def _write_held_out(job: TrainingJob) -> None:
    """A resumed run holds out the same rows, so it has the file."""
    rows, file = job.examples.held_out, job.folder / HELD_OUT_FILE
    if rows and not (job.checkpoint and file.exists()):
        with file.open("wb") as opened:
            for row in range(len(rows.lengths)):
                opened.write(rows.line(row))


def _refuse_other_files(job: TrainingJob) -> None:
    settings = job.folder / SETTINGS_FILE
    written = settings.read_bytes() if settings.exists() else b""
    if b'"keep_checkpoints"' in written:
        return  # A run that ended before its first checkpoint.
    for name in (
        SETTINGS_FILE,
        CHECKPOINTS,
        LOG_FILE,
        CONFIG_FILE,
        BEST,
        HELD_OUT_FILE,
        *[WEIGHTS] * job.recipe.tunes_weights,
        *[BASE] * bool(job.source.tuning),
    ):
        if (job.folder / name).exists() and not (name == SETTINGS_FILE and written == b""):  # Left by a full disk.
            raise UserError(f"{job.options.output_dir} holds {name}, but no finetune run; use another --output_dir")
