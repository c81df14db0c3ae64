"""The folder that `finetune` writes. Serving and export read it too, so its format is defined here.

    settings.json               the latest command's resolved settings
    checkpoints/STEP/record     Orbax JSON: `Record`, and the `checksums` of the record and of both trees
    checkpoints/STEP/adapter    Orbax tree: {"LAYER.TARGET": {"a": ..., "b": ...}}, float32, as in `Factors`
    checkpoints/STEP/optimiser  Orbax tree: {"mean": ..., "square": ...}, Adam's moments, each laid out as the adapter
    best/checkpoints/STEP       the checkpoint that evaluated best. So `best` opens as a run does
    base/checkpoints/0/record   if the model is a run of blocks, a copy of what it had tuned. `base` opens as one

A run of `--tune=blocks` has format version 2. It has no `adapter`, and its tuned weights are as in `tuned/files.py`.
Within a block's turn, `optimiser` is {"weights": ..., "mean": ..., "square": ...}, each {"UNIT.PATH": ...} in float32.

Arrays are whole and stored by layer, so a checkpoint depends on neither the devices nor the decoder's scans.
The first release wrote no checksums, and only the fields of `Record` up to `format_version`.
"""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from ...common import checksums
from ...common.errors import UserError
from ...common.files import write_whole
from ...common.places import is_url, path_or_url
from ...common.storage import cause_of, explained
from ..hf.adapter_chat import AdapterChat
from ..weights.identity import Identity
from ..weights.weight_formats import WeightFormats
from .adapter import Adapter, BaseModel, Factors

FORMAT_VERSION = 2  # The newest. A record has the oldest that can hold it.
SETTINGS_FILE, CHECKPOINTS, BEST, BASE = "settings.json", "checkpoints", "best", "base"
RECORD, ADAPTER, OPTIMISER = "record", "adapter", "optimiser"
TO_RESUME = "check its free space and your access, then run the same command to resume from the last finished one"
_CHECKSUMS = "checksums"
_KEPT_BASE, _RECORD_FILE = f"{BASE}/{CHECKPOINTS}/0", "metadata"


class Record(NamedTuple):
    """What a checkpoint holds beside its arrays."""

    step: int  # Steps done. With the seed in `settings` it is also the random state and the position in the data.
    base_model: str
    scales: Mapping[str, float]  # By target.
    settings: Mapping[str, Any]  # By flag.
    data_fingerprint: str = ""
    date: str = ""  # The day that the chat template was told, in ISO form.
    format_version: int = 1
    model: Identity | None = None
    chat: AdapterChat = AdapterChat()  # That of the adapter which the run began from. The data is read with it.
    end_ids: Sequence[int] = ()  # The further tokens that end its trained turns.
    encodings: str | None = None  # Of a quantised checkpoint.
    evaluation: Mapping[str, float] | None = None  # For a best checkpoint, its figures on the held-out rows.
    judged_by: str | None = None  # A checksum of those rows and of how they were scored.
    weights: Mapping[str, str] | None = None  # The file of each unit that has been tuned. LoRA has None.

    @property
    def base(self) -> BaseModel:
        return BaseModel(self.base_model, self.settings.get("revision"), self.settings.get("tokenizer"))

    @property
    def formats(self) -> WeightFormats:
        return WeightFormats(self.encodings, self.settings["weight_dtype"], self.settings["expert_dtype"])

    @property
    def tuned_chat(self) -> AdapterChat:
        return dataclasses.replace(self.chat, stop_ids=[*self.chat.stop_ids, *self.end_ids])

    def stored_with(self, trees: Mapping[str, Any]) -> dict[str, Any]:
        """As JSON, for a checkpoint whose other items are `trees`."""
        values = self._asdict() | {"model": self.model and self.model._asdict(), "chat": dataclasses.asdict(self.chat)}
        sums = {item: _tree_checksum(tree) for item, tree in trees.items()}
        return values | {_CHECKSUMS: {RECORD: checksums.of_json(values), **sums}}


class _Unreadable(UserError):
    """A checkpoint that is damaged, or out of reach."""


def run_path(path: str) -> epath.Path:
    """Orbax refuses relative paths."""
    return path_or_url(path if is_url(path) else os.path.abspath(os.path.expanduser(path)))


def write_file(path: epath.Path, content: bytes) -> None:
    """It appears whole or not at all, as a bucket's objects do anyway."""
    path.write_bytes(content) if is_url(path) else write_whole(Path(path), content)


def factors_key(layer: int, target: str) -> str:
    return f"{layer}.{target}"


def is_run_folder(path: str) -> bool:
    """Whether `path` is a run's `--output_dir`, or one checkpoint in it."""
    folder = run_path(path)
    with explained(f"Cannot read {path}", "check the path and your access to it"):
        return (folder / CHECKPOINTS).exists() or _is_checkpoint(folder)


def checkpoints(folder: epath.Path) -> list[epath.Path]:
    """The finished ones, in order. A save that failed or was cut short does not count."""
    return [folder / CHECKPOINTS / str(step) for step in _finished_steps(folder)]


def last_checkpoint(folder: epath.Path) -> epath.Path | None:
    return next(reversed(checkpoints(folder)), None)


def find_checkpoint(path: str) -> epath.Path:
    """A run's last finished checkpoint, or the one that `path` names."""
    folder = run_path(path)
    checkpoint = last_checkpoint(folder) or (folder if _is_checkpoint(folder) else None)
    if checkpoint is None:
        raise UserError(f"{path} has no finished checkpoint; give the --output_dir of a finetune run that saved one")
    return checkpoint


def best_of(path: str) -> str:
    """The path of a run's best checkpoint."""
    if (checkpoint := last_checkpoint(run_path(path) / BEST)) is None:
        raise UserError(
            f"{path} has no best checkpoint; give a run that had --eval_fraction or --eval_data, or leave out --best"
        )
    return str(checkpoint)


def run_of(checkpoint: epath.Path, record: Record) -> epath.Path:
    return checkpoint.parents[2 if record.judged_by else 1]


def kept_base(run: epath.Path) -> epath.Path | None:
    """Its own copy of the checkpoint that it began from, whose run may since have deleted it."""
    return run / _KEPT_BASE if (run / _KEPT_BASE / RECORD / _RECORD_FILE).exists() else None


def write_kept_base(run: epath.Path, record: Record) -> None:
    """Once the files that `record` names are there. Orbax would write the same, but start JAX's back end."""
    (folder := run / _KEPT_BASE / RECORD).mkdir(parents=True, exist_ok=True)
    write_file(folder / _RECORD_FILE, json.dumps(record._replace(judged_by=None).stored_with({})).encode())


def read_record(checkpoint: epath.Path) -> Record:
    with _offering_another(checkpoint):
        record = _read_record(checkpoint)[0]
    with explained(f"Cannot read the run of {checkpoint}", "check your access to it"):
        kept = checkpoint.parent.name == CHECKPOINTS and kept_base(run_of(checkpoint, record))
    return record._replace(base_model=str(kept)) if kept else record


def read_arrays(checkpoint: epath.Path, item: str) -> Any:
    """The tree `ADAPTER` or `OPTIMISER`, as NumPy arrays."""
    with _offering_another(checkpoint):
        return _read_arrays(checkpoint, item)


def read_run_adapter(path: str) -> Adapter:
    checkpoint = find_checkpoint(path)
    record, factors = read_record(checkpoint), {}
    if record.weights is not None:
        raise UserError(f"{path} holds a whole tuned model, not an adapter; give it as the model")
    for key, pair in read_arrays(checkpoint, ADAPTER).items():
        layer, target = key.split(".", 1)
        factors[int(layer), target] = Factors(pair["a"], pair["b"], record.scales[target])
    return Adapter(dict(sorted(factors.items())), path, record.base, record.formats, record.model, record.tuned_chat)


def _finished_steps(folder: epath.Path) -> list[int]:
    import orbax.checkpoint as ocp

    with explained(f"Cannot read {folder}", "check the path and your access to it"):
        if not (folder / CHECKPOINTS).exists():
            return []
        return sorted(checkpoint.step for checkpoint in ocp.step.standard_name_format().find_all(folder / CHECKPOINTS))


def _read_record(checkpoint: epath.Path) -> tuple[Record, Mapping[str, str]]:
    """With the checksums by item."""
    import orbax.checkpoint as ocp

    with _reading(checkpoint, RECORD):
        values: Any = ocp.JsonCheckpointHandler().restore(checkpoint / RECORD)
        if (sums := values.pop(_CHECKSUMS, {})) and sums[RECORD] != checksums.of_json(values):
            raise ValueError("it does not match its checksum")
        if values["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{checkpoint} has format version {values['format_version']}, but this pagedmoe reads up to "
                f"{FORMAT_VERSION}; upgrade pagedmoe"
            )
        for name in ("expert_dtype", "weight_dtype"):  # Older runs do not record them.
            values["settings"].setdefault(name, None)
        values["settings"].setdefault("tune", "lora")
        values["model"] = Identity(**values["model"]) if values.get("model") else None
        values["chat"] = AdapterChat(**values.get("chat", {}))
        return Record(**{name: values[name] for name in Record._fields if name in values}), sums


def _read_arrays(checkpoint: epath.Path, item: str) -> Any:
    _, sums = _read_record(checkpoint)
    with _reading(checkpoint, item):
        tree = _restore(checkpoint / item)
        if sums and sums[item] != _tree_checksum(tree):
            raise ValueError("it does not match its checksum")
        if not sums and not all(np.isfinite(array).all() for array in jax.tree.leaves(tree)):
            raise ValueError("it is not finite")
        return tree


def _restore(folder: epath.Path) -> dict[str, Any]:
    """With TensorStore, as Orbax does. Orbax would start JAX's back end before the plan has sized its memory."""
    import tensorstore

    layout, context, tree = json.loads((folder / "_METADATA").read_bytes()), tensorstore.Context(), {}
    base = f"{folder}/" if is_url(folder) else {"driver": "file", "path": f"{folder}/"}
    paths = [[part["key"] for part in leaf["key_metadata"]] for leaf in layout["tree_metadata"].values()]
    spec = {"driver": "zarr3" if layout["use_zarr3"] else "zarr", "kvstore": {"driver": "ocdbt", "base": base}}
    stores = [tensorstore.open(spec | {"path": ".".join(path)}, read=True, context=context) for path in paths]
    for (*parents, name), read in zip(paths, [store.result().read() for store in stores], strict=True):
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[name] = read.result()
    return tree


def _tree_checksum(tree: Any) -> str:
    named = [[key.key for key in path] + [array] for path, array in jax.tree.leaves_with_path(tree)]
    return checksums.of_parts(named, lambda leaf: checksums.of_json([*leaf[:-1], checksums.of_array(leaf[-1])]))


@contextlib.contextmanager
def _reading(checkpoint: epath.Path, item: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise _Unreadable(f"The {item} of {checkpoint} is damaged or cannot be read ({cause_of(error)})") from error


@contextlib.contextmanager
def _offering_another(checkpoint: epath.Path) -> Iterator[None]:
    """Taking an earlier step is left to the user, since it loses training and the fault may pass."""
    try:
        yield
    except _Unreadable as error:
        steps = _finished_steps(checkpoint.parent.parent) if checkpoint.parent.name == CHECKPOINTS else []
        others = (checkpoint.parent / str(step) for step in reversed(steps) if str(step) != checkpoint.name)
        if (sound := next(filter(_is_sound, others), None)) is None:
            raise UserError(f"{error}, and the run has no other that is sound; restore it from a copy") from error
        fix = f"give {sound} to --checkpoint or --adapter"
        if later := [str(step) for step in steps if step > int(sound.name)]:
            fix += f", or move {' and '.join(later)} out of {checkpoint.parent} to resume from it"
        raise UserError(f"{error}. The last sound step is {sound.name}: {fix}") from error


def _is_sound(checkpoint: epath.Path) -> bool:
    with contextlib.suppress(UserError):
        items = _read_record(checkpoint)[1] or (ADAPTER, OPTIMISER)
        return all(_read_arrays(checkpoint, item) for item in items if item != RECORD)
    return False


def _is_checkpoint(folder: epath.Path) -> bool:
    return folder.name.isdigit() and any((folder / item).exists() for item in (RECORD, ADAPTER))
