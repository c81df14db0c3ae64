"""One small module for each model family: a config reader and a weight mapping."""

from collections.abc import Mapping

from ...common.errors import UserError
from ..hf.config import Config
from . import deepseek_v3, gemma4, glm4_moe, gpt_oss, granite, llama, mixtral, qwen3, qwen3_5, qwen3_moe, qwen4
from .common import Family
from .gguf import GgufForm, Header

__all__: list[str] = []

_MODULES = deepseek_v3, gemma4, glm4_moe, gpt_oss, granite, llama, mixtral, qwen3, qwen3_5, qwen3_moe, qwen4
_FAMILIES = {kind: each for each in (*(x.FAMILY for x in _MODULES), qwen3_5.DENSE) for kind in each.model_types}


def family_of(config: Config) -> Family:
    kind = config.require("model_type", str)
    if kind not in _FAMILIES:
        raise UserError(f"The model_type {kind!r} in {config.origin} is not supported; use {', '.join(_FAMILIES)}")
    return _FAMILIES[kind]


def config_of_gguf(metadata: Config, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Config, GgufForm]:
    """The config of the model that a GGUF was made from."""
    name = metadata.require("general.architecture", str)
    has_experts = bool(metadata.get(f"{name}.expert_count", int, 0))
    forms = {
        each.gguf.architecture: (each.model_types[0], each.gguf)
        for each in _FAMILIES.values()
        if each.gguf and each.gguf.has_experts in (None, has_experts)
    }
    if name not in forms:
        raise UserError(f"The architecture {name!r} in {metadata.origin} is not supported; use {', '.join(forms)}")
    kind, form = forms[name]
    own = Config({key.removeprefix(f"{name}."): value for key, value in metadata.values.items()}, metadata.origin)
    return Config({"model_type": kind, **form.config(Header(own, shapes))}, metadata.origin), form
