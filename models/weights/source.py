"""A model as it is known before its weights are read."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from ...common.errors import UserError
from ...common.places import expanded, local_path
from ...configs import config_names, read_config
from ..architecture import Architecture
from ..families import config_of_gguf, family_of
from ..families.common import Family
from ..hf.adapter_chat import AdapterChat
from ..hf.config import Config
from ..hf.gguf_names import choose_model, is_gguf, only_gguf
from ..hf.tensor_files import TensorFiles
from ..hf.tokenizer import Tokenizer
from ..hf.tokenizer_files import TokenizerFiles
from ..readers.gguf.contents import Gguf
from ..readers.gguf.description import Description, describe
from ..readers.gguf.drafter import DraftingFile, find_drafting_file
from ..readers.gguf.places import HubShards, LocalShards, Shards, files_in
from ..readers.safetensors import Safetensors, expected_encoding
from ..readers.schemes import read_quantisation
from ..readers.schemes.common import Quantisation
from ..readers.stored import Contents
from .checkpoint import Checkpoint, with_encodings
from .matrices import matrix_shapes

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Tuning(NamedTuple):
    """What a run has made of a model's own weights."""

    base: "ModelSource"
    chat: AdapterChat
    overlay: Callable[[Checkpoint], Checkpoint]
    files: Callable[[], Mapping[int | str, Path]]  # Of the units that this run tuned. They are checked once.
    weights: Mapping[str, str]  # As in a `Record`, with those that earlier runs tuned. A file's name has its checksum.
    dtype: str  # That this run tuned in.


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """Attributes:
    name: As the user gave it.
    location: A name that opens it from any working directory.
    add_drafter: Gives its architecture the drafting layer, if there is one.
    folder: With its tokenizer and generation config; for a GGUF, in the cache. A description has none.
    fetch: Downloads an architecture's weights if need be. A description in `configs/models` has none.
    commit: Of a hub model.
    other_tokenizer: The location and the folder of one that the user gave in place of the model's.
    tokenizer_refusal: Why the model's own cannot be used.
    tuning: If it is a run. Its `folder` and `fetch` are then those of the model that it began from.
    """

    name: str
    location: str
    config: Config
    family: Family
    architecture: Architecture
    add_drafter: Callable[[Architecture], Architecture]
    folder: Path | None = None
    fetch: Callable[[Architecture], Contents] | None = None
    commit: str | None = None
    is_gguf: bool = False
    other_tokenizer: tuple[str, Path] | None = None
    tokenizer_refusal: str | None = None
    tuning: Tuning | None = None

    @property
    def lineage(self) -> list["ModelSource"]:
        """Itself, and each model that a run among these began from. The last is untuned."""
        return [self, *(self.tuning.base.lineage if self.tuning else ())]

    @property
    def tuned_weights(self) -> Mapping[str, str]:
        return self.tuning.weights if self.tuning else {}

    @property
    def is_tuned_in_float32(self) -> bool:
        return any(each.tuning and each.tuning.dtype == "float32" for each in self.lineage)

    @property
    def tokenizer_folder(self) -> Path | None:
        return self.other_tokenizer[1] if self.other_tokenizer else self.folder

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tuning:
            return self.tuning.chat.applied_to(self.tuning.base.tokenizer)
        if self.other_tokenizer is None:
            if self.tokenizer_refusal:
                raise UserError(self.tokenizer_refusal)
            return Tokenizer.of_bytes() if self.folder is None else Tokenizer.read(self.folder, self.config)
        name, folder = self.other_tokenizer
        tokenizer, vocabulary = Tokenizer.read(folder, self.config), self.architecture.vocabulary
        if tokenizer.size > vocabulary:
            raise UserError(
                f"--tokenizer={name} has {tokenizer.size:,} tokens, but {self.name} has {vocabulary:,}; "
                "give the tokenizer of the model that it was made from"
            )
        return tokenizer.derived(stop_ids=TokenizerFiles(self.folder).end_ids() if self.folder else ())

    def with_drafter(self) -> "ModelSource":
        extended = self.add_drafter(self.architecture)
        return dataclasses.replace(self, architecture=extended) if extended.drafter else self

    def open_checkpoint(self) -> Checkpoint:
        """Downloads the weights if need be, and checks their names and shapes."""
        if self.tuning:
            base = dataclasses.replace(self.tuning.base, architecture=self.architecture)
            return self.tuning.overlay(base.open_checkpoint())
        if self.fetch is None:
            raise UserError(f"{self.name} is only a description; add --random_weights, or give a hub id or a folder")
        return Checkpoint(self.fetch(self.architecture), self.architecture)


def open_model(name: str, revision: str | None = None, tokenizer: str | None = None) -> ModelSource:
    """`name` is a folder or GGUF file, a description in `configs/models`, or a hub id, tried in that order.

    A folder or hub id with several GGUF models takes a tag, as in `owner/name:Q4_K_M`.
    """
    source = _open(name, revision or None)
    if revision and not source.commit:
        raise UserError(f"--revision={revision} is for a hub model, but {name} is not one; leave it out, or empty")
    return dataclasses.replace(source, other_tokenizer=find_tokenizer(tokenizer)) if tokenizer else source


def _open(name: str, revision: str | None) -> ModelSource:
    path, (place, _, tag) = local_path(name, "--model", "a hub id"), name.rpartition(":")
    if name and path.is_dir():
        if only_gguf(files_in(path)):
            return _open_gguf(name, LocalShards(path / choose_model(name, files_in(path), None)[0]))
        if not (path / "config.json").exists():
            raise UserError(f"{path} has no config.json; give --model a Hugging Face model folder, hub id or GGUF file")
        return _open_folder(name, path)
    if path.name == "config.json" and path.is_file():
        return _open_folder(name, path.parent)
    if name in config_names("models"):
        return _read(name, Config(read_config("models", name), name), None)[0]
    if place and (folder := expanded(place)).is_dir():
        return _open_gguf(name, LocalShards(folder / choose_model(place, files_in(folder), tag)[0]))
    if _starts_as_gguf(path) or (is_gguf(name) and (not place or _is_path(name))):
        return _open_gguf(name, LocalShards(path))
    if _is_path(name):
        raise UserError(f"--model={name} is not a folder; give the folder with config.json, a GGUF file or a hub id")
    if place:
        return _open_gguf(name, HubShards(place, tag, revision))
    from ..hf.hub import fetch_description

    return _open_folder(name, fetch_description(name, revision), on_hub=True)


def _open_folder(name: str, folder: Path, on_hub: bool = False) -> ModelSource:
    source, quantisation = _read(name, Config.read(folder / "config.json"), folder)

    def fetch(_: Architecture) -> Contents:
        if on_hub:
            from ..hf.hub import fetch_weights

            fetch_weights(name, folder)
        return Safetensors(TensorFiles.of_safetensors(folder), source.family, quantisation)

    location, commit = (name, folder.name) if on_hub else (os.path.abspath(folder), None)
    return dataclasses.replace(source, location=location, fetch=fetch, commit=commit)


def _read(name: str, config: Config, folder: Path | None) -> tuple[ModelSource, Quantisation]:
    """With no weights."""
    family, quantisation = family_of(config), read_quantisation(config, folder)

    def encoded(architecture: Architecture) -> Architecture:
        keys = matrix_shapes(architecture) if quantisation.schemes else ()
        encodings = {key: expected_encoding(config, family, architecture, quantisation, key) for key in keys}
        return with_encodings(architecture, encodings)

    def add_drafter(architecture: Architecture) -> Architecture:
        return encoded(family.with_drafter(config, architecture))

    return ModelSource(name, name, config, family, encoded(family.read(config)), add_drafter, folder), quantisation


def _open_gguf(name: str, shards: Shards) -> ModelSource:
    description = describe(shards)
    shapes = {tensor: entry.shape for tensor, entry in description.tensors.items()}
    config, form = config_of_gguf(Config(description.metadata, shards.origin(next(iter(shards.sizes)))), shapes)
    family = family_of(config)

    def encoded(architecture: Architecture, tensors: Description = description) -> Architecture:
        return Checkpoint(Gguf(shards, tensors, form), architecture).architecture

    plain = family.read(config)
    # Where the layer is in a file of its own, the converter leaves its key out of the model's.
    extended = family.with_drafter(Config({**config.values, "num_nextn_predict_layers": 1}, config.origin), plain)

    @functools.cache
    def drafting_file() -> DraftingFile | None:
        layer, check = extended.drafter, functools.partial(encoded, extended)
        return find_drafting_file(shards, description, layer, check) if layer else None

    def add_drafter(architecture: Architecture) -> Architecture:
        if found := drafting_file():
            return encoded(extended, found.whole)
        return encoded(family.with_drafter(config, architecture))

    def fetch(architecture: Architecture) -> Contents:
        shards.fetch()
        if not (architecture.drafter and (found := drafting_file())):
            return Gguf(shards, description, form)
        found.shards.fetch()
        return Gguf(shards, found.whole, form)

    return ModelSource(
        name,
        shards.location,
        config,
        family,
        encoded(plain),
        add_drafter,
        description.folder,
        fetch,
        shards.commit,
        is_gguf=True,
        tokenizer_refusal=description.tokenizer_refusal,
    )


def find_tokenizer(name: str) -> tuple[str, Path]:
    """Its location and its folder."""
    if (path := local_path(name, "--tokenizer", "a hub id")).is_dir():
        return os.path.abspath(path), path
    if _is_path(name):
        raise UserError(f"--tokenizer={name} is not a folder; give the folder that holds tokenizer.json, or a hub id")
    from ..hf.hub import fetch_tokenizer

    return name, fetch_tokenizer(name)


def _is_path(name: str) -> bool:
    return Path(name).is_file() or name.startswith(("/", ".", "~"))


def _starts_as_gguf(path: Path) -> bool:
    """Ollama keeps its files under their checksums."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False
