"""Saving a run's state in the background. `models/lora/run_folder.py` has the format."""

from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from ..common.storage import drop_late_callbacks, explained
from ..models.lora import run_folder
from ..models.parallel import processes


class Saver:
    """At most one save is under way. A checkpoint counts only once it is whole, and only then is an old one deleted."""

    def __init__(self, folder: epath.Path, keep: int | None) -> None:
        drop_late_callbacks()
        self._folder = folder
        # One process writes whole arrays, so a checkpoint does not depend on the mesh.
        own = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(
            primary_host=own, active_processes={own} if processes.count() > 1 else None
        )
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, cleanup_tmp_directories=True, create=False, multiprocessing_options=alone
        )
        with self._explained():
            (folder / run_folder.CHECKPOINTS).mkdir(parents=True, exist_ok=True)
            self._manager = ocp.CheckpointManager(folder / run_folder.CHECKPOINTS, options=options)

    def save(self, record: run_folder.Record, trees: Mapping[str, Any]) -> None:
        items: Any = {item: ocp.args.PyTreeSave(arrays) for item, arrays in trees.items()}
        items[run_folder.RECORD] = ocp.args.JsonSave(record.stored_with(trees))
        with self._explained():
            self._manager.save(record.step, args=ocp.args.Composite(**items), force=True)

    def replace_all(self, record: run_folder.Record, trees: Mapping[str, Any]) -> None:
        """Saves, waits, and then deletes every other step, be it earlier or later."""
        with self._explained():
            if record.step in self._manager.all_steps():
                self._manager.delete(record.step)
            self.save(record, trees)
            self.wait()
            for step in set(self._manager.all_steps()) - {record.step}:
                self._manager.delete(step)

    def check(self) -> None:
        """Raises if a save has failed, so that a run does not go on for hours unsaved."""
        with self._explained():
            self._manager.check_for_errors()

    def wait(self) -> None:
        """Raises if the last save fails."""
        with self._explained():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._explained():
            self._manager.close()

    def _explained(self) -> Any:
        return explained(f"Cannot save a checkpoint in {self._folder}", run_folder.TO_RESUME)
