"""Mixtral."""

from ..architecture import Architecture, LayerSpec
from ..hf.config import Config
from ..network.routers import SoftmaxRouter
from . import common
from .gguf import GgufForm, Header


def _read(config: Config) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=131072, num_experts_per_tok=2)
    window = config.get("sliding_window", int, None)
    attention = common.read_attention(config, common.rope_parameters(config, theta=1e6), window=window)
    layers = [LayerSpec(attention, None, has_experts=True)] * config.count("num_hidden_layers")
    return common.read_architecture(config, layers, common.read_moe(config, "intermediate_size", SoftmaxRouter()))


FAMILY = common.Family(
    name="mixtral",
    model_types=("mixtral",),
    read=_read,
    names={**common.LAYER_NAMES, "moe.router": ("block_sparse_moe.gate", "mlp.gate")},
    fused_experts=(common.fused("mlp.experts"), common.fused("block_sparse_moe.experts")),
    separate_experts=(common.separate("block_sparse_moe.experts", gate="w1", up="w3", down="w2"),),
    gguf=GgufForm("llama", Header.usual_config, interleaves_pairs=True, has_experts=True),
)
