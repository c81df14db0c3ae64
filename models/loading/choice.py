"""Which model and adapters a command means by `--model` and `--adapter`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...common.errors import UserError
from ..hf.tokenizer import Tokenizer
from ..lora.adapter import BaseModel
from ..lora.files import adapter_base_model, read_adapter_chat
from ..tuned.source import is_tuned_run, open_run
from ..weights.source import ModelSource
from .options import ModelOptions


class Choice(NamedTuple):
    given: ModelOptions
    names_model: bool  # Whether the user gave `--model`.
    paths: Mapping[str, str]  # Of `--adapter`, by name.

    @property
    def options(self) -> ModelOptions:
        """Unless it is given, the model is the one that the first of `paths` was trained on."""
        given = self.given
        if (base := adapter_base_model(next(iter(self.paths.values()))) if self.paths else None) is None:
            return given
        base = base.unless_given(given.model if self.names_model else None, given.revision, given.tokenizer)
        return dataclasses.replace(given, model=base.name, revision=base.revision, tokenizer=base.tokenizer)

    @property
    def runs(self) -> dict[str, str]:
        """Those of `paths` that hold tuned weights, and so are models of their own."""
        return {name: path for name, path in self.paths.items() if is_tuned_run(path)}

    @property
    def adapters(self) -> dict[str, str]:
        return {name: path for name, path in self.paths.items() if not is_tuned_run(path)}

    def only(self, name: str) -> "Choice":
        return self._replace(paths={name: self.paths[name]})

    def open(self) -> ModelSource:
        """For a command that holds one model."""
        options, runs = self.options, self.runs
        if not runs:
            return options.open()
        path, *others = [*runs.values(), *self.adapters.values()]
        if others:
            raise UserError(
                f"{path} holds a whole tuned model, so it cannot share one with {others[0]}; give it alone, or give "
                "it to --model for adapters that were trained on it"
            )
        return open_run(path, BaseModel(options.model, options.revision, options.tokenizer))


def named_adapters(given: Sequence[str]) -> dict[str, str]:
    """Paths by name, from values of the form NAME=PATH, or PATH, which is then named after its last part."""
    paths: dict[str, str] = {}
    for value in given:
        named = re.fullmatch(r"([\w.:-]+)=(.+)", value)
        name, path = named.groups() if named else (value.rstrip("/").rpartition("/")[2], value)
        if name in paths:
            raise UserError(f"Two adapters are named {name}; give each a name, as in --adapter=NAME={path}")
        paths[name] = path
    return paths


def adapter_tokenizer(path: str | None, source: ModelSource) -> Tokenizer:
    """The model's, with the adapter's own template and end tokens."""
    return source.tokenizer if path is None else read_adapter_chat(path, source).applied_to(source.tokenizer)
