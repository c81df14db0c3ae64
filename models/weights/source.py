"""A model as it is known before its weights are read."""

import dataclasses
import functools
import os
from pathlib import Path

from ...common.errors import UserError
from ...configs import config_names, read_config
from ..architecture import Architecture
from ..families import family_of
from ..families.common import Family
from ..hf.config import Config
from ..hf.tensor_files import refuse_other_formats
from ..hf.tokenizer import Tokenizer
from .checkpoint import Checkpoint

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclasses.dataclass(frozen=True)
class ModelSource:
    name: str  # As the user gave it.
    config: Config
    family: Family
    architecture: Architecture
    folder: Path | None  # None for a description in `configs/models`, which has neither weights nor tokenizer.
    on_hub: bool = False

    @property
    def commit(self) -> str | None:
        """Of a hub model."""
        return self.folder.name if self.on_hub and self.folder else None

    @property
    def location(self) -> str:
        """A name that opens it from any working directory."""
        return self.name if self.on_hub or self.folder is None else os.path.abspath(self.folder)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.of_bytes() if self.folder is None else Tokenizer.read(self.folder, self.config)

    def open_checkpoint(self) -> Checkpoint:
        """Downloads the weights if need be, and checks their names and shapes."""
        if self.folder is None:
            raise UserError(f"{self.name} is only a description; add --random_weights, or give a hub id or a folder")
        if self.on_hub:
            from ..hf.hub import fetch_weights

            fetch_weights(self.name, self.folder)
        return Checkpoint(self.folder, self.family, self.architecture)


def open_model(name: str, revision: str | None = None) -> ModelSource:
    """`name` is a folder, a description in `configs/models`, or a hub id, tried in that order."""
    path, on_hub = Path(name).expanduser(), False
    if name and path.is_dir():
        folder = path
        if not (folder / "config.json").exists():
            files = sorted(file.name for file in folder.iterdir())
            if any(file.lower().endswith(".gguf") for file in files):
                raise refuse_other_formats(folder, files)
            raise UserError(f"{folder} has no config.json; give a Hugging Face model folder or hub id to --model")
    elif name in config_names("models"):
        folder = None
    elif path.suffix.lower() == ".gguf":
        raise refuse_other_formats(path.parent, [path.name])
    elif path.is_file() or name.startswith(("/", ".", "~")):
        raise UserError(f"--model={name} is not a folder; give the folder that holds config.json, or a hub id")
    else:
        from ..hf.hub import fetch_description

        folder, on_hub = fetch_description(name, revision or None), True
    if revision and not on_hub:
        raise UserError(f"--revision={revision} is for a hub model, but {name} is not one; leave it out, or empty")
    config = Config(read_config("models", name), name) if folder is None else Config.read(folder / "config.json")
    for section in (config, config.section("text_config")):
        if quantisation := section.section("quantization_config").values:
            raise UserError(
                f"{name} holds {str(quantisation.get('quant_method', 'quantised')).upper()} weights, which are not "
                "supported; use the model's bfloat16, float16 or float32 release"
            )
    family = family_of(config)
    return ModelSource(name, config, family, family.read(config), folder, on_hub)
