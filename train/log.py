"""A run's figures, as JSON Lines and as TensorBoard events."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from etils import epath
from tensorboardX import SummaryWriter

from ..models.run_folder import explained, is_url

LOG_FILE, EVENTS = "log.jsonl", "tensorboard"

type Entry = dict[str, Any]  # A `step` and figures.


class Log:
    """A bucket's objects cannot be appended to, so for a URL the files grow locally and `publish` copies them."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        """Forgets what an earlier command logged after `step`, since those steps will be taken again."""
        self._folder = folder
        self._staging = tempfile.TemporaryDirectory() if is_url(folder) else None
        self._local = Path(self._staging.name if self._staging else folder)
        with self._explained():
            self.earlier = [entry for entry in read_log(folder) if step and entry["step"] <= step]
            kept = self._local / f"{LOG_FILE}.new"
            kept.write_text("".join(f"{json.dumps(entry)}\n" for entry in self.earlier))
            kept.replace(self._local / LOG_FILE)
            first_new = step and step + 1
            self._events = SummaryWriter(
                str(self._local / EVENTS), purge_step=first_new, flush_secs=10, filename_suffix=f".{first_new}"
            )

    def add(self, entry: Entry) -> None:
        with self._explained(), (self._local / LOG_FILE).open("a") as file:
            file.write(f"{json.dumps(entry)}\n")
        for name, value in entry.items():
            if name != "step":
                self._events.add_scalar("eval/loss" if name == "eval_loss" else f"train/{name}", value, entry["step"])

    def publish(self) -> None:
        with self._explained():
            self._events.flush()
            if self._staging:
                for file in [self._local / LOG_FILE, *(self._local / EVENTS).iterdir()]:
                    (self._folder / file.relative_to(self._local).as_posix()).write_bytes(file.read_bytes())

    def close(self) -> None:
        with self._explained():
            self._events.close()
        self.publish()
        if self._staging:
            self._staging.cleanup()

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return explained(f"Cannot write the log in {self._folder}", "check its free space and your access")


def read_log(folder: epath.Path) -> list[Entry]:
    entries = []
    for line in (folder / LOG_FILE).read_bytes().splitlines() if (folder / LOG_FILE).exists() else []:
        with contextlib.suppress(ValueError):  # A kill may have cut the last line.
            entries.append(json.loads(line))
    return entries
