"""Opens a run of `--tune=blocks` as a model: the one that it began from, with the tuned weights in place of its own."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from etils import epath

from ...common.errors import UserError
from ...common.places import expanded
from ..architecture import EXPERT_MATRICES
from ..hf.adapter_chat import AdapterChat
from ..hf.tensor_files import TensorFiles, read_header
from ..lora import run_folder
from ..lora.adapter import BaseModel
from ..lora.files import run_record
from ..readers.stored import Stored
from ..weights.checkpoint import Checkpoint
from ..weights.source import ModelSource, Tuning, open_model
from .files import WEIGHTS, Unit, checked_files

_FIX = "give that model to --model, and the run to --adapter or --checkpoint"


def open_model_or_run(name: str, revision: str | None = None, tokenizer: str | None = None) -> ModelSource:
    """As `open_model`, but `name` may also be such a run, or one of its checkpoints."""
    if not name or (expanded(name) / "config.json").exists() or (record := run_record(name)) is None:
        return open_model(name, revision, tokenizer)
    if record.weights is None:
        raise UserError(f"{name} holds a LoRA adapter, not a model; give it to --adapter")
    return open_run(name, record.base.unless_given(None, revision, tokenizer))


def is_tuned_run(path: str) -> bool:
    return (record := run_record(path)) is not None and record.weights is not None


def open_run(path: str, base: BaseModel) -> ModelSource:
    """`base` says where the model that it began from is now."""
    try:
        source = open_model_or_run(*base)
    except UserError as error:
        raise UserError(f"{path} was tuned from {base.name}, which cannot be opened: {error}. Or {_FIX}") from error
    return with_run(source, path)


def with_run(source: ModelSource, path: str) -> ModelSource:
    """`source` is the model that the run began from. If that was a run too, it may be the one which that began from."""
    record = run_folder.read_record(checkpoint := run_folder.find_checkpoint(path))
    kept = None if source.tuning else run_folder.kept_base(run_folder.run_of(checkpoint, record))
    if kept and (first := run_folder.read_record(kept).model) and not first.difference(source):
        source = with_run(source, str(kept))

    @functools.cache
    def files() -> dict[Unit, Path]:
        if record.settings["random_weights"]:
            raise UserError(f"{path} began from --random_weights, so it is no model; train it again without")
        if difference := record.model and record.model.difference(source):
            raise UserError(f"{source.name} is not the model that {path} was tuned from: it has {difference}; {_FIX}")
        return checked_files(checkpoint, record)

    weights, dtype = {**source.tuned_weights, **(record.weights or {})}, record.settings["dtype"]
    return dataclasses.replace(
        source,
        name=path,
        location=str(checkpoint),
        commit=None,
        tuning=Tuning(source, record.tuned_chat, lambda base: overlaid(base, files()), files, weights, dtype),
    )


def keep_as_base(source: ModelSource, run: epath.Path) -> None:
    """Copies into `run` all that runs have tuned of `source`, as one run on the model that the first began from.

    Links would take no room, but making one looks like a change to whoever pages experts from the file.
    """
    *runs, untuned = source.lineage
    files = {unit: file for each in reversed(runs) if each.tuning for unit, file in each.tuning.files().items()}
    first = run_folder.read_record(run_folder.run_path(runs[-1].location))
    (folder := run / run_folder.BASE / WEIGHTS).mkdir(parents=True, exist_ok=True)
    for file in files.values():
        run_folder.write_file(folder / file.name, file.read_bytes())
    settings = {**first.settings, "tokenizer": source.other_tokenizer and source.other_tokenizer[0]}
    chat, weights = AdapterChat.between(untuned.tokenizer, source.tokenizer), dict(source.tuned_weights)
    run_folder.write_kept_base(run, first._replace(settings=settings, chat=chat, end_ids=(), weights=weights))


def overlaid(base: Checkpoint, units: Mapping[Unit, Path]) -> Checkpoint:
    tuned, tensors = copy.copy(base), dict(base.files.tensors)
    tuned.parameters, tuned.experts = dict(base.parameters), dict(base.experts)
    for unit, file in units.items():
        own = TensorFiles(file, read_header(file))
        stored = {
            path: Stored(path, x.shape, None, functools.partial(own.read, path)) for path, x in own.tensors.items()
        }
        layer = unit if isinstance(unit, int) else None
        tuned.parameters |= {(layer, path): one for path, one in stored.items() if path not in EXPERT_MATRICES}
        if layer is not None and layer in base.experts:
            each = zip(*(stored[path].unstacked() for path in EXPERT_MATRICES), strict=True)
            tuned.experts[layer] = [[gate, up, x.viewed(x.shape[::-1], np.transpose)] for [gate], [up], [x] in each]
        tensors |= {f"{file.name}/{path}": info for path, info in own.tensors.items()}
    # Caches of a model's weights are keyed by these.
    tuned.files = TensorFiles(next(iter(units.values())).parent if units else base.files.origin, tensors)
    return tuned
