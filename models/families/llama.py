"""Llama, and the dense models that share its layout, such as SmolLM2."""

from typing import Any

from ...common.errors import UserError
from ..architecture import Architecture, LayerSpec
from ..hf.config import Config
from . import common
from .gguf import ROPE_FACTORS, GgufForm, Header
from .rope import DIVISORS


def _read(config: Config) -> Architecture:
    if config.get("mlp_bias", bool, False):
        raise UserError(f"{config.origin} sets mlp_bias, which is not supported")
    config = config.with_defaults(max_position_embeddings=2048)
    attention = common.read_attention(config, common.rope_parameters(config, theta=1e4))
    layer = LayerSpec(attention, config.count("intermediate_size"), has_experts=False)
    return common.read_architecture(config, [layer] * config.count("num_hidden_layers"), None)


def _from_gguf(header: Header) -> dict[str, Any]:
    """The converter keeps Llama 3's scaling only as what it does to each frequency."""
    config = header.usual_config()
    return config | {"rope_parameters": config["rope_parameters"] | header.renamed(**{DIVISORS: ROPE_FACTORS})}


FAMILY = common.Family(
    name="llama",
    model_types=("llama",),
    read=_read,
    names=common.LAYER_NAMES,
    gguf=GgufForm("llama", _from_gguf, interleaves_pairs=True, rope_factors=True, has_experts=False),
)
