"""Granite MoE."""

from typing import Any

from ..architecture import Architecture, LayerSpec
from ..hf.config import Config
from ..network.routers import SoftmaxRouter
from . import common
from .gguf import GgufForm, Header


def _read(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048, num_experts_per_tok=2)
    scale = config.get("attention_multiplier", float, 1.0)
    attention = common.read_attention(config, common.rope_parameters(config, theta=1e4), scale)
    return common.read_architecture(
        config,
        [LayerSpec(attention, None, has_experts=True)] * config.count("num_hidden_layers"),
        common.read_moe(config, "intermediate_size", SoftmaxRouter()),
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        residual_scale=config.get("residual_multiplier", float, 1.0),
        logit_divisor=config.get("logits_scaling", float, 1.0),
    )


def _from_gguf(header: Header) -> dict[str, Any]:
    scales = {"embedding_multiplier": "embedding_scale", "residual_multiplier": "residual_scale"}
    scales |= {"attention_multiplier": "attention.scale", "logits_scaling": "logit_scale"}
    return header.usual_config() | header.renamed(**scales)


FAMILY = common.Family(
    name="granite",
    model_types=("granitemoe",),
    read=_read,
    names={**common.LAYER_NAMES, "moe.router": ("block_sparse_moe.router.layer", "block_sparse_moe.router")},
    fused_experts=(
        ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        common.fused("block_sparse_moe.experts"),
    ),
    gguf=GgufForm("granitemoe", _from_gguf, interleaves_pairs=True),
)
