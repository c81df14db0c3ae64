"""Qwen3.5 and 3.6, MoE and dense, text only. Most of their layers are Gated DeltaNet."""

import dataclasses
from typing import Any

from ...common.errors import UserError
from ...kernels.delta_rule.inputs import Sizes
from ..architecture import Architecture, LayerSpec, Router
from ..hf.config import Config
from ..network.recurrence import DeltaSpec
from ..network.routers import SoftmaxRouter
from . import common
from .gguf import GGUF_NAMES, GgufForm, Header

_LINEAR = "linear_attention"
_SIZES = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"


def _read(config: Config) -> Architecture:
    has_experts = "moe" in config.require("model_type", str)
    return read_hybrid(common.text_part(config, tied_head=False), SoftmaxRouter() if has_experts else None)


def read_hybrid(
    config: Config, router: Router | None, rotated: float = 0.25, sigmoid_gate: bool = False
) -> Architecture:
    """From the text model's settings. A dense one has no `router`. `rotated` is the default share of a head."""
    has_experts = router is not None
    config = config.with_defaults(head_dim=256, max_position_embeddings=32768, num_experts_per_tok=8)
    if not config.get("attn_output_gate", bool, True) or config.get("hidden_act", str, "silu") != "silu":
        raise UserError(f"{config.origin} needs attn_output_gate and the hidden_act silu, as the released models have")
    # A text token has the same position in each of the sections of their multimodal RoPE, which is then the usual one.
    rope = common.rope_parameters(config, theta=1e4).with_defaults(partial_rotary_factor=rotated)
    attention = common.read_attention(config, rope, partial_rope=True, qk_norm=True, gated=True, norm_offset=1.0)
    sizes = Sizes(*(config.count(f"linear_{name}") for name in _SIZES))
    if sizes.value_heads % sizes.key_heads:
        raise UserError(f"{config.origin} has {sizes.value_heads} linear value heads over {sizes.key_heads} key heads")
    interval = config.count("full_attention_interval", 4)
    mixers = common.by_layer_type(
        config, lambda layer: (layer + 1) % interval, DeltaSpec(sizes, sigmoid_gate), attention, _LINEAR
    )
    width = config.count("shared_expert_intermediate_size" if has_experts else "intermediate_size")
    moe = common.read_moe(config, "moe_intermediate_size", router) if router else None
    layers = [LayerSpec(mixer, width, has_experts, gated_mlp=has_experts) for mixer in mixers]
    return common.read_architecture(config, layers, moe, norm_offset=1.0)


def from_gguf(header: Header) -> dict[str, Any]:
    metadata = header.metadata
    count = header.main_layers()
    sizes = header.renamed(
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
        linear_key_head_dim="ssm.state_size",
        linear_conv_kernel_dim="ssm.conv_kernel",
        shared_expert_intermediate_size="expert_shared_feed_forward_length",
    )
    config = header.usual_config()
    return (config | sizes) | {
        "num_hidden_layers": count,
        "layer_types": [_LINEAR if f"blk.{n}.ssm_a" in header.shapes else common.FULL for n in range(count)],
        "linear_value_head_dim": metadata.count("ssm.inner_size") // metadata.count("ssm.time_step_rank"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
    }


# Our name, transformers' and llama.cpp's.
_RECURRENT = {
    "in_proj_qkv": ("in_proj_qkv", "attn_qkv"),
    "in_proj_z": ("in_proj_z", "attn_gate"),
    "in_proj_b": ("in_proj_b", "ssm_beta"),
    "in_proj_a": ("in_proj_a", "ssm_alpha"),
    "out_proj": ("out_proj", "ssm_out"),
    "convolution": ("conv1d.weight", "ssm_conv1d.weight"),
    "log_rate": ("A_log", "ssm_a"),
    "rate_bias": ("dt_bias", "ssm_dt.bias"),
    "output_scale": ("norm.weight", "ssm_norm.weight"),
}
_NAMES = {**common.LAYER_NAMES, **{f"attention.{x}": (f"linear_attn.{name}",) for x, (name, _) in _RECURRENT.items()}}
HYBRID_GGUF_NAMES = {
    **GGUF_NAMES,
    **{f"attention.{ours}": (name,) for ours, (_, name) in _RECURRENT.items()},
    **common.GGUF_SHARED_NAMES,
    f"{common.SHARED}.output_gate": ("ffn_gate_inp_shexp",),
    **dict.fromkeys(["mlp_norm", "moe_norm"], ("post_attention_norm",)),
}

_OWN_NAMES = {
    **common.OWN_NAMES,
    **{f"drafter.{x}_norm": (f"mtp.pre_fc_norm_{x}",) for x in ("embedding", "hidden")},
    "drafter.projection": ("mtp.fc",),
    "drafter.norm": ("mtp.norm",),
}

DENSE = common.Family(
    name="qwen3_5",
    model_types=("qwen3_5", "qwen3_5_text"),
    read=_read,
    names=_NAMES,
    own_names=_OWN_NAMES,
    drafter="mtp.layers.0.",
    gguf=GgufForm("qwen35", from_gguf, HYBRID_GGUF_NAMES),
)
FAMILY = dataclasses.replace(
    DENSE,
    name="qwen3_5_moe",
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    names={
        **_NAMES,
        common.SHARED: ("mlp.shared_expert",),
        f"{common.SHARED}.output_gate": ("mlp.shared_expert_gate",),
        "moe.router": ("mlp.gate",),
    },
    separate_experts=(common.separate("mlp.experts"),),
    gguf=GgufForm("qwen35moe", from_gguf, HYBRID_GGUF_NAMES),
)
