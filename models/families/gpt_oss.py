"""OpenAI's gpt-oss."""

import dataclasses
from typing import Any

from ...kernels.numerics import Activation
from ..architecture import Architecture, LayerSpec
from ..hf.config import Config
from ..network.routers import SoftmaxRouter
from . import common
from .gguf import GGUF_NAMES, GgufForm, Header

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def _read(config: Config) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=131072, rms_norm_eps=1e-5, head_dim=64, attention_bias=True, num_experts_per_tok=4
    )
    if not config.values.keys() & {"rope_parameters", "rope_scaling"}:
        config = config.with_defaults(rope_scaling=_YARN)
    attention = common.read_attention(config, common.rope_parameters(config, theta=15e4), sinks=True)
    sliding = dataclasses.replace(attention, window=config.count("sliding_window", 128))
    mixers = common.by_layer_type(config, lambda layer: layer % 2 == 0, sliding, attention)
    moe = dataclasses.replace(common.read_moe(config, "intermediate_size", SoftmaxRouter()), biased=True)
    clamped = Activation(config.get("swiglu_alpha", float, 1.702), 0, config.get("swiglu_limit", float, 7.0), 1)
    layers = [LayerSpec(mixer, None, has_experts=True) for mixer in mixers]
    return dataclasses.replace(common.read_architecture(config, layers, moe), activation=clamped)


def _from_gguf(header: Header) -> dict[str, Any]:
    """Older files do not record `truncate`."""
    config = header.usual_config()
    return config | {"rope_parameters": {"truncate": False} | config["rope_parameters"]}


_GGUF_NAMES = {
    **GGUF_NAMES,
    "attention.sinks": ("attn_sinks.weight",),
    "moe_norm": ("post_attention_norm",),
    **{f"moe.{name}_bias": (f"ffn_{name}_exps.bias",) for name in ("gate", "up", "down")},
}

FAMILY = common.Family(
    name="gpt_oss",
    model_types=("gpt_oss",),
    read=_read,
    names={
        **common.LAYER_NAMES,
        "moe.router": ("mlp.router",),
        **dict.fromkeys(["moe.gate_bias", "moe.up_bias"], ("mlp.experts.gate_up_proj_bias",)),
        "moe.down_bias": ("mlp.experts.down_proj_bias",),
    },
    alternating=True,
    gguf=GgufForm("gpt-oss", _from_gguf, _GGUF_NAMES),
)
