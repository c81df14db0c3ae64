"""Saving a run's state in the background, and restoring it. `models/lora/run_folder.py` has the format."""

from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from ..common.storage import drop_late_callbacks
from ..models.architecture import Architecture
from ..models.lora import run_folder
from ..models.parallel import processes
from .factors import ByLayer, Pair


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

    def save(self, record: run_folder.Record, factors: ByLayer, mean: ByLayer, square: ByLayer) -> None:
        def tree(by_layer: ByLayer) -> dict[str, Any]:
            return {run_folder.factors_key(*key): pair._asdict() for key, pair in by_layer.items()}

        trees = {run_folder.ADAPTER: tree(factors), run_folder.OPTIMISER: {"mean": tree(mean), "square": tree(square)}}
        items: Any = {item: ocp.args.PyTreeSave(arrays) for item, arrays in trees.items()}
        items[run_folder.RECORD] = ocp.args.JsonSave(record.stored_with(trees))
        with self._explained():
            self._manager.save(record.step, args=ocp.args.Composite(**items), force=True)

    def replace_all(self, record: run_folder.Record, *arrays: ByLayer) -> None:
        """Saves, waits, and then deletes every other step, be it earlier or later."""
        with self._explained():
            if record.step in self._manager.all_steps():
                self._manager.delete(record.step)
            self.save(record, *arrays)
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
        fix = "check its free space and your access, then run the same command to resume from the last finished one"
        return run_folder.explained(f"Cannot save a checkpoint in {self._folder}", fix)


def restore(checkpoint: epath.Path, architecture: Architecture) -> tuple[ByLayer, ...]:
    """What `Saver.save` was given after its record."""
    adapter = run_folder.read_run_adapter(str(checkpoint))
    adapter.check(architecture)
    moments = run_folder.read_arrays(checkpoint, run_folder.OPTIMISER)
    mean, square = (
        {key: Pair(**moments[name][run_folder.factors_key(*key)]) for key in adapter.factors}
        for name in ("mean", "square")
    )
    return {key: Pair(a, b) for key, (a, b, _) in adapter.factors.items()}, mean, square
