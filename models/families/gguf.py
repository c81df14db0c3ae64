"""What the families share in GGUF files: usual tensor names, and usual metadata as keys of a config."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...common.errors import UserError
from ..hf.config import Config

ROPE_FACTORS, NGRAM_TABLE = "rope_freqs.weight", "per_layer_token_embd.weight"

# As `common.LAYER_NAMES`.
GGUF_NAMES: Mapping[str, tuple[str, ...]] = {
    "attention_norm": ("attn_norm",),
    **{f"attention.{name}_proj": (f"attn_{name}",) for name in "qkv"},
    "attention.o_proj": ("attn_output",),
    **{f"attention.{name}_norm": (f"attn_{name}_norm",) for name in "qk"},
    "mlp_norm": ("ffn_norm",),
    **{f"mlp.{name}_proj": (f"ffn_{name}",) for name in ("gate", "up", "down")},
    "moe_norm": ("ffn_norm",),
    "moe.router": ("ffn_gate_inp",),
    "drafter.embedding_norm": ("nextn.enorm",),
    "drafter.hidden_norm": ("nextn.hnorm",),
    "drafter.projection": ("nextn.eh_proj",),
    "drafter.norm": ("nextn.shared_head_norm",),
}

_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_nextn_predict_layers": "nextn_predict_layers",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    **{name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")},
}
# Settings that no family has, with the values at which they do nothing.
_NEUTRAL = {
    "attention.causal": True,
    "prism.hadamard.version": None,  # The weights are rotated.
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


class Header(NamedTuple):
    metadata: Config  # Without the architecture's name before each key.
    shapes: Mapping[str, tuple[int, ...]]  # Of the tensors.

    def renamed(self, **keys: str) -> dict[str, Any]:
        """A config's settings, each from a key of the metadata, if that is there."""
        return {ours: self.metadata.values[theirs] for ours, theirs in keys.items() if theirs in self.metadata.values}

    def main_layers(self) -> int:
        """The count without those for multi-token prediction, which come last."""
        return self.metadata.count("block_count") - self.metadata.get("nextn_predict_layers", int, 0)

    def usual_config(self) -> dict[str, Any]:
        metadata = self.metadata
        for key, neutral in _NEUTRAL.items():
            if (value := metadata.values.get(key, neutral)) != neutral:
                raise UserError(f"{metadata.origin} sets {key} to {value}, which is not supported")
        if "token_embd.weight" not in self.shapes:
            raise UserError(f"{metadata.origin} lacks the tensor token_embd.weight; give the file of a whole model")
        rope = self.renamed(**_ROPE_KEYS)
        if rope.get("rope_type") == "none":
            del rope["rope_type"]
        elif rope.get("factor"):
            rope.setdefault("rope_type", "linear")
        whole = metadata.count("embedding_length") // metadata.count("attention.head_count")
        head_size = metadata.count("attention.key_length", max(whole, 1))
        if (turning := metadata.count("rope.dimension_count", head_size)) != head_size:
            rope["partial_rotary_factor"] = turning / head_size
        return self.renamed(**_KEYS) | {
            "vocab_size": self.shapes["token_embd.weight"][0],
            "tie_word_embeddings": "output.weight" not in self.shapes,
            "attention_bias": any(f"blk.0.attn_{name}.bias" in self.shapes for name in ("q", "qkv")),
            "rope_parameters": {"rope_theta": 1e4} | rope,
        }


@dataclasses.dataclass(frozen=True)
class GgufForm:
    """How llama.cpp's converter writes a family.

    Attributes:
      architecture: Its `general.architecture`.
      config: Makes the model's config.json again, apart from `model_type`.
      interleaves_pairs: The rows of the query and key matrices were reordered, to put RoPE's pairs side by side.
      rope_factors: `config` reads the tensor `ROPE_FACTORS`, whose values are in the metadata under that name.
      has_experts: Tells apart two families with one `architecture`.
    """

    architecture: str
    config: Callable[[Header], dict[str, Any]]
    names: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=lambda: GGUF_NAMES)
    interleaves_pairs: bool = False
    rope_factors: bool = False
    has_experts: bool | None = None
