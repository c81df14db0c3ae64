"""One small module for each model family: a config reader and a weight mapping."""

from ...common.errors import UserError
from ..hf.config import Config
from . import gemma4, granite, mixtral, qwen3_moe
from .common import Family

__all__: list[str] = []

_FAMILIES = {
    kind: module.FAMILY for module in (gemma4, granite, mixtral, qwen3_moe) for kind in module.FAMILY.model_types
}


def family_of(config: Config) -> Family:
    kind = config.require("model_type", str)
    if kind not in _FAMILIES:
        raise UserError(f"The model_type {kind!r} in {config.origin} is not supported; use {', '.join(_FAMILIES)}")
    return _FAMILIES[kind]
