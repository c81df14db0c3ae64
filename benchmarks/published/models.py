"""The architectures of the models in published runs, as changes to provided ones."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from pagedmoe.configs import read_config
from pagedmoe.models.architecture import Architecture
from pagedmoe.models.weights.source import open_model

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_LONG = {"max_position_embeddings": 131072}
_QUANTISATION = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    # NVIDIA's releases leave the mixers in bfloat16.
    "fp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*_attn*", "*mlp.gate", "lm_head"]},
}


def _sized(*sizes: int, **more: Any) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=True)) | more


_SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-32b": ("qwen3-8b", _sized(5120, 25600, 64, 64)),
    "qwen3-235b-a22b": ("qwen3-30b-a3b", _sized(4096, 12288, 94, 64, moe_intermediate_size=1536)),
    "qwen3.5-397b-a17b": (
        "qwen3.5-35b-a3b",
        _sized(4096, 1024, 60, 32, linear_num_value_heads=64, num_experts=512, num_experts_per_tok=10)
        | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    ),
    "mistral-7b": ("llama-3.1-8b", {"vocab_size": 32000}),
    "llama-2-70b": ("llama-3.1-8b", _sized(8192, 28672, 80, 64, vocab_size=32000)),
    "llama-3.1-70b": ("llama-3.1-8b", _sized(8192, 28672, 80, 64)),
    "llama-3.1-405b": ("llama-3.1-8b", _sized(16384, 53248, 126, 128)),
    "mixtral-8x22b": ("mixtral-8x7b", _sized(6144, 16384, 56, 48)),
}


@functools.cache
def architecture_of(model: str, precision: str) -> Architecture:
    """gpt-oss's `fp4` is the MXFP4 that it is released in."""
    base, changes = _SHAPES.get(model, (model, {}))
    config = read_config("models", base) | changes | _LONG
    if config["model_type"] != "gpt_oss" or precision != "fp4":
        config["quantization_config"] = _QUANTISATION.get(precision)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        return open_model(folder).architecture
