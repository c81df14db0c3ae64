"""Writes a run for other tools: as PEFT's files, or as its model's with the changes in them."""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from etils import epath

from ...common.errors import UserError
from ...common.places import is_url
from ...common.progress import Progress, no_progress
from ...common.sizes import format_size
from ...common.storage import explained
from ...models.hf.adapter_chat import AdapterChat
from ...models.hf.hub import fetch_processor
from ...models.hf.tensor_files import INDEX_FILE, SINGLE_FILE
from ...models.lora.adapter import Adapter
from ...models.lora.peft_writer import peft_files
from ...models.lora.run_folder import Record, run_path
from ...models.weights.checkpoint import Checkpoint
from ...models.weights.source import ModelSource
from .card import CARD_FILE, model_card
from .chat import chat_files, is_chat_file
from .merge import merged_shard, plan_merge
from .tuned import TunedShard, tuned_tensors

_MODEL_CONFIG = "config.json"
_SIDE_FILES = re.compile(r"(?!\.|adapter_).*(?<!\.index)\.(json|jinja|txt|model|tiktoken)|(LICENSE|NOTICE).*")


def check_output_dir(output_dir: str) -> None:
    folder = run_path(output_dir)
    with explained(f"Cannot read {output_dir}", "check the path and your access to it"):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(
                f"{output_dir} already exists and is not an empty folder; choose another --output_dir, or remove it "
                "if it is what a killed export left"
            )


def export_peft(adapter: Adapter, source: ModelSource, output_dir: str, record: Record | None = None) -> None:
    with _new_folder(output_dir) as output:
        files = chat_files(adapter.chat, source) | {CARD_FILE: model_card(adapter, source, record, merged=False)}
        for name, content in (files | peft_files(adapter, source)).items():
            with output.create(name) as file:
                file.write(content)


def refuse_to_merge(source: ModelSource) -> None:
    if names := sorted({encoding.name for _, encoding in source.architecture.encodings}):
        reason = f"it is quantised ({', '.join(names)}), and rounding its weights again would lose much of the adapter"
    elif source.is_gguf:
        reason = "it is a GGUF file, and a merged model is a copy of its base's safetensors files"
    elif source.tuning:
        raise UserError(f"Cannot merge into the run {source.name}; export that first, and give its folder to --model")
    else:
        return
    raise UserError(
        f"Cannot merge into {source.name}: {reason}; give --model the model's bfloat16 release, or leave out --merge"
    )


def export_merged(
    adapter: Adapter,
    source: ModelSource,
    output_dir: str,
    progress: Progress = no_progress,
    record: Record | None = None,
) -> None:
    """The model's own files, with the same shards, names and types."""
    if source.folder is None:
        raise UserError(f"{source.name} is only a description, with no weights to merge into; give those to --model")
    refuse_to_merge(source)
    checkpoint = source.open_checkpoint()
    refuse_to_merge(dataclasses.replace(source, architecture=checkpoint.architecture))
    updates = plan_merge(adapter, checkpoint, source.family)
    shards = {file.name: (merged_shard(file, updates), file.stat().st_size) for file in _shard_files(checkpoint)}
    files = chat_files(adapter.chat, source) | {CARD_FILE: model_card(adapter, source, record, merged=True)}
    _write_model(source, shards, files, output_dir, functools.partial(progress, "Merging"))


def export_tuned(source: ModelSource, output_dir: str, progress: Progress, record: Record) -> None:
    """The files of the model that a run of blocks began from, with the same shards and names."""
    base = source.lineage[-1]
    if base.is_gguf:
        raise UserError(
            f"Cannot export {source.name}, as it began from a GGUF file; give it to --model to use it, or tune the "
            "model's safetensors release to get one for other tools"
        )
    tuned, checkpoint = source.open_checkpoint(), base.open_checkpoint()
    tensors = tuned_tensors(checkpoint, tuned, base.family)
    shards = {file.name: (shard := TunedShard(file, tensors), shard.size) for file in _shard_files(checkpoint)}
    files = chat_files(AdapterChat.between(base.tokenizer, source.tokenizer), base)
    files[CARD_FILE] = model_card(None, base, record, merged=True)
    if source.is_tuned_in_float32:
        files[_MODEL_CONFIG] = f"{json.dumps(_in_float32(base.config.values), indent=2)}\n".encode()
    _write_model(base, shards, files, output_dir, functools.partial(progress, "Writing"))


def _in_float32(config: Mapping[str, Any]) -> dict[str, Any]:
    """Other tools load a model in the type that its config names, which would round the tuning away."""
    nested = {key: _in_float32(value) for key, value in config.items() if key == "text_config"}
    return {**config, **nested, **dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")}


def _shard_files(checkpoint: Checkpoint) -> list[Path]:
    return sorted({info.file for info in checkpoint.files.tensors.values()})


def _write_model(
    source: ModelSource,
    shards: Mapping[str, tuple[Iterable[bytes], int]],
    files: Mapping[str, bytes],
    output_dir: str,
    progress: Callable[[int, int], object],
) -> None:
    """`shards` have their pieces and their size. The source's other files are copied."""
    assert source.folder is not None
    if source.commit:
        fetch_processor(source.name, source.folder)
    names = {file.name for file in source.folder.iterdir() if file.is_file() and _SIDE_FILES.fullmatch(file.name)}
    names |= set() if (source.folder / SINGLE_FILE).exists() else {INDEX_FILE}
    files = {**{name: (source.folder / name).read_bytes() for name in names if not is_chat_file(name)}, **files}
    done, total = 0, sum(size for _, size in shards.values())
    with _new_folder(output_dir) as output:
        if not is_url(output_dir) and (free := shutil.disk_usage(output.folder).free) < total:
            raise UserError(
                f"The merged model takes {format_size(total)}, but the disk of {output_dir} has {format_size(free)} "
                "free; make room, or choose another --output_dir"
            )
        for name, (pieces, _) in shards.items():
            with output.create(name) as file:
                for piece in pieces:
                    file.write(piece)
                    progress(done := done + len(piece), total)
        for name in sorted(files, key=lambda name: name == _MODEL_CONFIG):
            with output.create(name) as file:
                file.write(files[name])


@dataclasses.dataclass
class _Output:
    folder: epath.Path
    files: list[epath.Path] = dataclasses.field(default_factory=list)

    def create(self, name: str) -> IO:
        self.files.append(self.folder / name)
        self.files[-1].parent.mkdir(exist_ok=True)
        return self.files[-1].open("wb")


@contextlib.contextmanager
def _new_folder(output_dir: str) -> Iterator[_Output]:
    """A failure removes what was written.

    A bucket cannot rename a folder into place. So callers write the config last, and no tool loads what a killed
    export leaves behind.
    """
    check_output_dir(output_dir)
    output = _Output(run_path(output_dir))
    with explained(f"Cannot write {output_dir}", "check the free space and your access to it"):
        existed = output.folder.exists()
        output.folder.mkdir(parents=True, exist_ok=True)
        try:
            yield output
        except BaseException:
            with contextlib.suppress(OSError):
                for file in reversed(output.files):
                    file.unlink(missing_ok=True)
                for inner in {file.parent for file in output.files} - {output.folder}:
                    inner.rmdir()
                if not existed:
                    output.folder.rmdir()
            raise
