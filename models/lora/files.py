"""An adapter from wherever the user has it: a run folder, a PEFT folder, or the Hugging Face Hub."""

import dataclasses
import logging
import os
import re
from pathlib import Path
from typing import cast

from etils import epath

from ...common.errors import UserError
from ...common.places import is_url
from ...common.storage import explained
from ..hf.adapter_chat import CHAT_FILES, AdapterChat
from ..weights.identity import Identity
from ..weights.source import ModelSource
from .adapter import Adapter, BaseModel
from .peft_config import CONFIG_FILE, TENSOR_FILE
from .peft_reader import peft_base_model, read_peft, read_peft_config
from .run_folder import Record, find_checkpoint, is_run_folder, read_record, read_run_adapter, run_path

_WANTED = "give a finetune run's --output_dir, or a PEFT adapter's folder or hub id"

_log = logging.getLogger(__name__)


def read_adapter(path: str, source: ModelSource) -> Adapter:
    """Refuses one that was not made for a model of this architecture."""
    if _is_run(path):
        adapter = read_run_adapter(path)
    else:
        folder = _peft_folder(path)
        adapter = dataclasses.replace(read_peft(folder, path, source), chat=_peft_chat(folder, source))
    adapter.check(source.architecture)
    if warning := other_tuning(path, adapter.base, adapter.model, source):
        _log.warning(warning)
    return adapter


def other_tuning(path: str, base: BaseModel | None, model: Identity | None, source: ModelSource) -> str | None:
    """A warning, if `source` is not the model that the adapter learnt on, and either of them is a run of blocks.

    `base` and `model` are as in `Adapter`. Such models have one architecture and are easily taken for each other.
    Others are not worth reading all weights for.
    """
    if source.fetch is None or base is None:
        return None
    if is_url(base.name) and not _is_run(path):  # A stranger's config must not send us to the network.
        return None
    try:
        tuned = (run := run_record(base.name)) and run.weights
    except UserError:  # That place is out of reach from here.
        return None
    if (tuned or {}) == source.tuned_weights:
        return None
    plain = dataclasses.replace(source, architecture=source.architecture.without_drafter())
    if model and not model.difference(plain):  # One is an export of the other.
        return None
    return f"{path} was trained on {base.name}, not on {source.name}; give that to --model"


def read_adapter_chat(path: str, source: ModelSource) -> AdapterChat:
    """`read_adapter(...).chat`, without reading the factors."""
    return record.tuned_chat if (record := run_record(path)) else _peft_chat(_peft_folder(path), source)


def run_record(path: str) -> Record | None:
    """That of the checkpoint which `read_adapter` reads, or None for a PEFT adapter."""
    return read_record(find_checkpoint(path)) if _is_run(path) else None


def adapter_base_model(path: str) -> BaseModel | None:
    """The model that an adapter says it was trained on."""
    return record.base if (record := run_record(path)) else peft_base_model(read_peft_config(_peft_folder(path)))


def _peft_chat(folder: epath.Path, source: ModelSource) -> AdapterChat:
    """A model that is only described has none of the tokens that the folder's files name."""
    with explained(f"Cannot read the tokenizer's files in {folder}", "save or download them again"):
        if source.folder is None or not any((folder / name).exists() for name in CHAT_FILES):
            return AdapterChat()
        return AdapterChat.between(source.tokenizer, source.tokenizer.derived(cast(Path, folder)))


def _is_run(path: str) -> bool:
    """Another trainer's folder may have `checkpoints` beside its PEFT files."""
    return is_run_folder(path) and not (run_path(path) / CONFIG_FILE).exists()


def _peft_folder(path: str) -> epath.Path:
    # With a folder `runs` here, `runs/frist` is a slip and not a hub id.
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not os.path.exists(os.path.dirname(path))
    folder = _download(path) if is_hub_id else run_path(path)
    if folder.name in (CONFIG_FILE, TENSOR_FILE):
        folder = folder.parent
    with explained(f"Cannot read {path}", "check the path and your access to it"):
        if not path or not folder.is_dir():
            raise UserError(f"There is no folder {path!r}; {_WANTED}")
        if not (folder / CONFIG_FILE).exists():
            if (folder / "config.json").exists():
                raise UserError(f"{path} is a whole model, not an adapter; give it to --model")
            if inner := sorted(folder.glob(f"*/{CONFIG_FILE}"), key=lambda file: (len(str(file)), str(file))):
                raise UserError(f"{path} has no {CONFIG_FILE}; give a folder in it, such as {inner[-1].parent}")
            raise UserError(f"{path} has neither checkpoints nor {CONFIG_FILE}; {_WANTED}")
        if not (folder / TENSOR_FILE).exists():
            raise UserError(
                f"{path} has no {TENSOR_FILE}; adapter_model.bin is a pickle, which is not read, "
                "so save the adapter with a current PEFT"
            )
    return folder


def _download(repository: str) -> epath.Path:
    import huggingface_hub

    with explained(f"{repository} is not a folder, and could not be downloaded from the hub", _WANTED):
        names = [CONFIG_FILE, TENSOR_FILE, *CHAT_FILES]
        return epath.Path(huggingface_hub.snapshot_download(repository, allow_patterns=names))
