"""The weights that a run of `--tune=blocks` has changed, in `weights/UNIT-CHECKSUM.safetensors` in its folder.

A *unit* is a layer's number, `embedding` or `head`. Its file has each parameter under its path in the decoder, in the
model's type, and each of `EXPERT_MATRICES` as [E, F, H]. A checkpoint's record names its files, so checkpoints share
those of the units that did not change between them.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from etils import epath

from ...common import checksums
from ...common.cache import TUNED, cache_folder, make_room
from ...common.errors import UserError
from ...common.files import write_whole
from ...common.places import is_url
from ...common.storage import explained
from ..lora import run_folder
from ..lora.run_folder import BEST, Record

WEIGHTS = "weights"

type Unit = int | str


def unit_named(name: str) -> Unit:
    return int(name) if name.isdigit() else name


def write_unit(run: epath.Path, unit: Unit, weights: Mapping[str, np.ndarray]) -> str:
    """Returns the file's name."""
    content = safetensors.numpy.save({path: np.ascontiguousarray(values) for path, values in weights.items()})
    name = f"{unit}-{checksums.of_bytes(content)}.safetensors"
    with explained(f"Cannot save a checkpoint in {run}", run_folder.TO_RESUME):
        run_folder.write_file(run / WEIGHTS / name, content)
    return name


def checked_files(checkpoint: epath.Path, record: Record) -> dict[Unit, Path]:
    """On this machine. Those of a bucket are copied to the cache."""
    run = run_folder.run_of(checkpoint, record)
    return {unit_named(unit): _checked(run / WEIGHTS / name) for unit, name in (record.weights or {}).items()}


def remove_unused(run: epath.Path) -> None:
    """Whatever no finished checkpoint names. No save may be under way."""
    try:
        records = [
            run_folder.read_record(one) for folder in (run, run / BEST) for one in run_folder.checkpoints(folder)
        ]
    except UserError:  # Its files are not known, and it may yet be restored from a copy.
        return
    used = {name for record in records for name in (record.weights or {}).values()}
    with explained(f"Cannot remove old weights from {run / WEIGHTS}", "check your access to it"):
        for path in list((run / WEIGHTS).iterdir()) if (run / WEIGHTS).exists() else ():
            if path.name not in used:
                path.rmtree() if path.is_dir() else path.unlink()


def _checked(file: epath.Path) -> Path:
    with explained(
        f"Cannot read the tuned weights {file}", f"the run's {WEIGHTS} folder must be beside its checkpoints"
    ):
        local = _downloaded(file) if is_url(file) else Path(file)
        with local.open("rb") as opened:
            found = hashlib.file_digest(opened, "sha256").hexdigest()
    if not found.startswith(file.stem.rpartition("-")[2]):
        raise UserError(f"The tuned weights {local} do not match their checksum; restore them from a copy of the run")
    return local


def _downloaded(file: epath.Path) -> Path:
    entry = cache_folder() / TUNED / checksums.of_json(str(file.parent))
    if not (local := entry / file.name).exists():
        content = file.read_bytes()
        make_room(len(content), entry)
        write_whole(local, content)
    return local
