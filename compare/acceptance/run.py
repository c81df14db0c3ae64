"""Runs the stages, each in a process of its own, and keeps `acceptance.json` up to date after each."""

import dataclasses
import datetime
import json
import math
import re
import shutil
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from ...common.child import ChildError, call_in_child
from ...common.errors import UserError
from ...common.files import write_whole
from ...models.machine.device import free_host_memory
from ...models.machine.hardware import Hardware
from .stages import STAGE_SECONDS, STAGES, Setting, Stage
from .summary import summary

FORMAT, VERSION = "pagedmoe-acceptance", 1
RECORD, SUMMARY = "acceptance.json", "summary.md"

_NOT_REACHED = "Not reached yet; the same command goes on from here"


@dataclasses.dataclass(frozen=True)
class StageRecord:
    name: str
    status: Literal["passed", "failed", "skipped"] = "skipped"
    reason: str | None = _NOT_REACHED
    seconds: float | None = None
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)


class Acceptance:
    """A run in a folder. If an earlier one is there, this goes on with the stages that it did not pass."""

    def __init__(self, folder: Path, hardware: Hardware) -> None:
        self.folder = folder.absolute()
        self._machine = {"platform": hardware.platform, "device": hardware.device_kind, "jax": metadata.version("jax")}
        self._machine["runtime"] = hardware.runtime
        self.stages = {stage.name: StageRecord(stage.name) for stage in STAGES}
        self._setting = Setting(hardware, free_host_memory(), self.folder)
        if (self.folder / RECORD).exists():
            self._resume()
        self._save()

    @property
    def complete(self) -> bool:
        return all(record.reason != _NOT_REACHED for record in self.stages.values())

    def run(self, minutes: float | None = None) -> Iterator[StageRecord]:
        """Yields each stage as it ends. One that the time cuts short is left for the next call."""
        deadline = time.monotonic() + 60 * (minutes or math.inf)
        waiting = [stage for stage in STAGES if self.stages[stage.name].status != "passed"]
        for stage in sorted(waiting, key=lambda stage: self.stages[stage.name].status == "failed"):
            if record := self._attempt(stage, deadline - time.monotonic()):
                self.stages[stage.name] = record
                self._save()
                yield record

    def as_json(self) -> dict[str, Any]:
        hardware = self._setting.hardware
        return {
            "format": FORMAT,
            "version": VERSION,
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "machine": self._machine,
            "memory": {"device": hardware.usable[0] if hardware.usable else None, "host": self._setting.free_host},
            "complete": self.complete,
            "stages": list(map(dataclasses.asdict, self.stages.values())),
        }

    def _attempt(self, stage: Stage, seconds: float) -> StageRecord | None:
        """None if there is no time for it."""
        if stage.needs_gpu and self._setting.hardware.platform != "gpu":
            return StageRecord(stage.name, reason="It needs a GPU")
        if stage.needs_program and not shutil.which(stage.needs_program):
            return StageRecord(stage.name, reason=f"It needs the program {stage.needs_program}")
        if seconds <= 0:
            return None
        start, log = time.monotonic(), self.folder / "logs" / f"{stage.name}.log"
        try:
            outcome = call_in_child(stage.run, self._setting, time_limit=min(seconds, STAGE_SECONDS), log=log)
            figures, problems = outcome.figures, outcome.problems
        except (ChildError, UserError) as error:
            if isinstance(error, ChildError) and error.timed_out and seconds < STAGE_SECONDS:
                return None
            if library := re.search(r"No module named '(?!pagedmoe)(\w+)", str(error)):
                return StageRecord(stage.name, reason=f"It needs the library {library[1]}")
            figures, problems = {}, [f"{error} (see logs/{log.name})"]
        status = "failed" if problems else "passed"
        return StageRecord(stage.name, status, "; ".join(problems) or None, time.monotonic() - start, figures)

    def _resume(self) -> None:
        """Later stages use the memory that the first ones found, so that all run the same models."""
        path = self.folder / RECORD
        try:
            earlier = json.loads(path.read_bytes())
            known, machine = (earlier["format"], earlier["version"]) == (FORMAT, VERSION), earlier["machine"]
            device, host = earlier["memory"]["device"], int(earlier["memory"]["host"])
            records = [StageRecord(**record) for record in earlier["stages"]]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UserError(f"{path} cannot be read ({error}); remove it, or give another --output_dir") from error
        if not known or machine != self._machine:
            raise UserError(f"{path} is from another machine or version, {machine}; give another --output_dir")
        self.stages |= {record.name: record for record in records if record.name in self.stages}
        hardware = dataclasses.replace(self._setting.hardware, usable=(device,) if device else ())
        self._setting = Setting(hardware, host, self.folder)

    def _save(self) -> None:
        record = self.as_json()
        try:
            (self.folder / "logs").mkdir(parents=True, exist_ok=True)
            write_whole(self.folder / RECORD, json.dumps(record, indent=2).encode())
            write_whole(self.folder / SUMMARY, summary(record).encode())
        except OSError as error:
            raise UserError(f"Cannot write in {self.folder}: {error.strerror}; give another --output_dir") from error
