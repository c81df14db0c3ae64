"""A run's figures, as JSON Lines and as TensorBoard events."""

import contextlib
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2
from tensorboardX.summary import scalar

from ...common.files import write_whole
from ...common.places import is_url
from ...common.storage import explained

LOG_FILE, EVENTS = "log.jsonl", "tensorboard"
_FLUSH_SECONDS = 10
_PROTO: Any = event_pb2  # Its classes are made as it is imported.

type Entry = dict[str, Any]  # A `step` and figures. Those of an evaluation begin with `eval_`.


class Reporter(Protocol):
    """Gets what the log does."""

    def add(self, entry: Entry) -> None: ...

    def close(self) -> None: ...


def tagged(entry: Entry) -> dict[str, float]:
    """Its numbers, as `train/loss` or `eval/loss`."""
    return {
        name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
        for name, value in entry.items()
        if name != "step" and isinstance(value, int | float)
    }


class Log:
    """A bucket's objects cannot be appended to, so for a URL the files grow locally and `publish` copies them."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        """Forgets what an earlier command logged after `step`, since those steps will be taken again."""
        self._folder = folder
        self._staging = tempfile.TemporaryDirectory() if is_url(folder) else None
        self._local = Path(self._staging.name if self._staging else folder)
        with self._explained():
            self.earlier = [entry for entry in read_log(folder) if step and entry["step"] <= step]
            write_whole(self._local / LOG_FILE, "".join(f"{json.dumps(entry)}\n" for entry in self.earlier).encode())
            (self._local / EVENTS).mkdir(exist_ok=True)
            first_new = step and step + 1
            # `SummaryWriter` writes from a thread. A full disk ends that with a traceback, and the run then hangs.
            self._events = EventsWriter(str(self._local / EVENTS / "events"), f".{first_new}")
            self._write_event(first_new, session_log={"status": "START"})  # So that TensorBoard forgets too.
        self._flushed = 0.0

    def add(self, entry: Entry) -> None:
        with self._explained():
            with (self._local / LOG_FILE).open("a") as file:
                file.write(f"{json.dumps(entry)}\n")
            for tag, value in tagged(entry).items():
                self._write_event(entry["step"], summary=scalar(tag, value))
            if time.monotonic() - self._flushed > _FLUSH_SECONDS:
                self._events.flush()
                self._flushed = time.monotonic()

    def publish(self) -> None:
        with self._explained():
            self._events.flush()
            if self._staging:
                for file in [self._local / LOG_FILE, *(self._local / EVENTS).iterdir()]:
                    (self._folder / file.relative_to(self._local).as_posix()).write_bytes(file.read_bytes())

    def close(self) -> None:
        self.publish()
        with self._explained():
            self._events.close()
        if self._staging:
            self._staging.cleanup()

    def _write_event(self, step: int, **content: Any) -> None:
        self._events.write_event(_PROTO.Event(wall_time=time.time(), step=step, **content))

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return explained(
            f"Cannot write the log in {self._folder}", "check its free space and your access, then run the same command"
        )


def is_evaluated(entries: Sequence[Entry], step: int) -> bool:
    return any("eval_loss" in entry and entry["step"] == step for entry in entries)


def read_log(folder: epath.Path) -> list[Entry]:
    entries = []
    for line in (folder / LOG_FILE).read_bytes().splitlines() if (folder / LOG_FILE).exists() else []:
        with contextlib.suppress(ValueError):  # A kill may have cut the last line.
            entries.append(json.loads(line))
    return entries
