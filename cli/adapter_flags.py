"""`--adapter`, for the commands that generate."""

import dataclasses
import re
from collections.abc import Sequence

from absl import flags

from ..models.loading import ModelOptions
from ..paging.errors import UserError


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


def with_base_model(options: ModelOptions, values: flags.FlagValues, paths: Sequence[str]) -> ModelOptions:
    """Without `--model`, the model is the one that the first adapter was trained on."""
    if not paths or values["model"].present:
        return options
    from ..models.adapter_files import adapter_base_model

    return dataclasses.replace(options, model=adapter_base_model(paths[0]) or options.model)
