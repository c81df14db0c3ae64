"""The folder that `finetune` writes. Serving and export read it too, so its format is defined here.

    settings.json               the latest command's resolved settings
    checkpoints/STEP/record     Orbax JSON: `Record`
    checkpoints/STEP/adapter    Orbax tree: {"LAYER.TARGET": {"a": ..., "b": ...}}, float32, as in `Factors`
    checkpoints/STEP/optimiser  Orbax tree: {"mean": ..., "square": ...}, Adam's moments, each laid out as the adapter

Arrays are whole and stored by layer, so a checkpoint depends on neither the devices nor the decoder's scans.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from etils import epath

from ..paging.errors import UserError
from .adapter import UNQUANTISED, Adapter, Factors

FORMAT_VERSION = 1
SETTINGS_FILE, CHECKPOINTS = "settings.json", "checkpoints"
RECORD, ADAPTER, OPTIMISER = "record", "adapter", "optimiser"


class Record(NamedTuple):
    """What a checkpoint holds beside its arrays."""

    step: int  # Steps done. With the seed in `settings` it is also the random state and the position in the data.
    base_model: str
    scales: Mapping[str, float]  # By target.
    settings: Mapping[str, Any]  # By flag.
    data_fingerprint: str = ""
    date: str = ""  # The day that the chat template was told, in ISO form.
    format_version: int = FORMAT_VERSION


def is_url(path: str | epath.Path) -> bool:
    return "://" in str(path)


def run_path(path: str) -> epath.Path:
    """Orbax refuses relative paths."""
    return epath.Path(path if is_url(path) else os.path.abspath(os.path.expanduser(path)))


def factors_key(layer: int, target: str) -> str:
    return f"{layer}.{target}"


def is_run_folder(path: str) -> bool:
    """Whether `path` is a run's `--output_dir`, or one checkpoint in it."""
    folder = run_path(path)
    with explained(f"Cannot read {path}", "check the path and your access to it"):
        return (folder / CHECKPOINTS).exists() or _is_checkpoint(folder)


def last_checkpoint(folder: epath.Path) -> epath.Path | None:
    """The last finished one. A save that failed or was cut short does not count."""
    import orbax.checkpoint as ocp

    with explained(f"Cannot read {folder}", "check the path and your access to it"):
        if not (folder / CHECKPOINTS).exists():
            return None
        found = ocp.step.standard_name_format().find_all(folder / CHECKPOINTS)
        steps = [checkpoint.step for checkpoint in found]
    return folder / CHECKPOINTS / str(max(steps)) if steps else None


def read_record(checkpoint: epath.Path) -> Record:
    import orbax.checkpoint as ocp

    with _undamaged(checkpoint):
        values: Any = ocp.JsonCheckpointHandler().restore(checkpoint / RECORD)
        if values["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{checkpoint} has format version {values['format_version']}, but this pagedmoe reads up to "
                f"{FORMAT_VERSION}; upgrade pagedmoe"
            )
        values["settings"].setdefault("expert_dtype", None)  # Older runs do not record it.
        return Record(**{name: values[name] for name in Record._fields})


def read_arrays(checkpoint: epath.Path, item: str) -> Any:
    """The tree `ADAPTER` or `OPTIMISER`, as NumPy arrays."""
    import orbax.checkpoint as ocp

    with _undamaged(checkpoint):
        return ocp.PyTreeCheckpointHandler().restore(checkpoint / item)


def read_run_adapter(path: str) -> Adapter:
    """The adapter in a run's last finished checkpoint, or in the checkpoint that `path` names."""
    folder = run_path(path)
    checkpoint = last_checkpoint(folder) or (folder if _is_checkpoint(folder) else None)
    if checkpoint is None:
        raise UserError(f"{path} has no finished checkpoint; give the --output_dir of a finetune run that saved one")
    record, factors = read_record(checkpoint), {}
    for key, pair in read_arrays(checkpoint, ADAPTER).items():
        layer, target = key.split(".", 1)
        factors[int(layer), target] = Factors(pair["a"], pair["b"], record.scales[target])
    return Adapter(
        dict(sorted(factors.items())), path, record.base_model, record.settings["expert_dtype"] or UNQUANTISED
    )


@contextlib.contextmanager
def explained(problem: str, fix: str) -> Iterator[None]:
    """Turns a failure of storage into one line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Orbax, TensorStore and each file system have their own types.
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise UserError(f"{problem} ({cause}); {fix}") from error


def _undamaged(checkpoint: epath.Path) -> contextlib.AbstractContextManager[None]:
    return explained(f"Cannot read the checkpoint {checkpoint}", "if it is damaged, delete it to use the one before")


def _is_checkpoint(folder: epath.Path) -> bool:
    return folder.name.isdigit() and (folder / RECORD).exists() and (folder / ADAPTER).exists()
