"""Qwen3-MoE."""

from typing import Any

from ..architecture import Architecture, LayerSpec
from ..hf.config import Config
from ..network.routers import SoftmaxRouter
from . import common
from .gguf import GgufForm, Header


def _read(config: Config) -> Architecture:
    window = config.values.get("sliding_window", 4096) if config.get("use_sliding_window", bool, False) else None
    config = config.with_defaults(max_position_embeddings=32768, num_experts_per_tok=8)
    attention = common.read_attention(config, common.rope_parameters(config, theta=1e4), window=window, qk_norm=True)
    dense, step = config.get("mlp_only_layers", list, []), config.count("decoder_sparse_step", 1)
    layers = [
        LayerSpec(attention, config.count("intermediate_size"), has_experts=False)
        if index in dense or (index + 1) % step
        else LayerSpec(attention, None, has_experts=True)
        for index in range(config.count("num_hidden_layers"))
    ]
    moe = common.read_moe(config, "moe_intermediate_size", SoftmaxRouter(config.get("norm_topk_prob", bool, False)))
    return common.read_architecture(config, layers, moe)


def _from_gguf(header: Header) -> dict[str, Any]:
    """The converter does not record `norm_topk_prob`, which every released model sets."""
    dense = [n for n in range(header.metadata.count("block_count")) if f"blk.{n}.ffn_gate.weight" in header.shapes]
    return header.usual_config() | {"norm_topk_prob": True, "mlp_only_layers": dense}


FAMILY = common.Family(
    name="qwen3_moe",
    model_types=("qwen3_moe",),
    read=_read,
    names={**common.LAYER_NAMES, "moe.router": ("mlp.gate",)},
    separate_experts=(common.separate("mlp.experts"),),
    gguf=GgufForm("qwen3moe", _from_gguf),
)
