"""The dense Qwen3 models."""

import dataclasses

from ...common.errors import UserError
from ..architecture import Architecture, LayerSpec
from ..hf.config import Config
from . import common
from .gguf import GgufForm, Header

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _read(config: Config) -> Architecture:
    window = config.values.get("sliding_window", 4096) if config.get("use_sliding_window", bool, False) else None
    config = config.with_defaults(max_position_embeddings=32768, head_dim=128)
    full = common.read_attention(config, common.rope_parameters(config, theta=1e4), qk_norm=True)
    mixers = {_FULL: full, _SLIDING: dataclasses.replace(full, window=window)}
    count, first_sliding = config.count("num_hidden_layers"), config.get("max_window_layers", int, 28)
    kinds = config.get("layer_types", list, [_FULL if index < first_sliding else _SLIDING for index in range(count)])
    if len(kinds) != count or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise UserError(f"layer_types in {config.origin} must be {count} times {_FULL} or {_SLIDING}")
    layers = [LayerSpec(mixers[kind], config.count("intermediate_size"), has_experts=False) for kind in kinds]
    return common.read_architecture(config, layers, None)


FAMILY = common.Family(
    name="qwen3",
    model_types=("qwen3",),
    read=_read,
    names=common.LAYER_NAMES,
    gguf=GgufForm("qwen3", Header.usual_config),
)
