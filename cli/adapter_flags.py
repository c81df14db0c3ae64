"""`--adapter`, for the commands that generate."""

import dataclasses
import re
from collections.abc import Sequence

from absl import flags

from ..common.errors import UserError
from ..models.hf.tokenizer import Tokenizer
from ..models.loading.options import ModelOptions
from ..models.weights.source import ModelSource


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
    if path is None:
        return source.tokenizer
    from ..models.lora.files import read_adapter_chat

    return read_adapter_chat(path, source).applied_to(source.tokenizer)


def with_base_model(options: ModelOptions, values: flags.FlagValues, paths: Sequence[str]) -> ModelOptions:
    """Without `--model` and `--revision`, the model is the one that the first adapter was trained on."""
    if not paths:
        return options
    from ..models.lora.files import adapter_base_model

    if (base := adapter_base_model(paths[0])) is None:
        return options
    base = base.unless_given(options.model if values["model"].present else None, options.revision, options.tokenizer)
    return dataclasses.replace(options, model=base.name, revision=base.revision, tokenizer=base.tokenizer)
