"""Gemma 4, MoE and dense, text only."""

from typing import Any

from ...common.errors import UserError
from ..architecture import Architecture, LayerSpec
from ..hf.config import Config
from ..network.routers import ScaledRouter
from . import common
from .common import FULL, SLIDING
from .gguf import GGUF_NAMES, ROPE_FACTORS, GgufForm, Header

_DEFAULT_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _read(config: Config) -> Architecture:
    config = common.text_part(config, tied_head=True)
    _refuse_variants(config)
    config = _with_one_rope_section(config).with_defaults(
        head_dim=256, hidden_activation="gelu_pytorch_tanh", max_position_embeddings=131072, tie_word_embeddings=True
    )
    types = common.by_layer_type(config, lambda layer: (layer + 1) % 6, SLIDING, FULL)
    layers = [_read_layer(config, index, kind) for index, kind in enumerate([*types[:-1], FULL])]
    moe = None
    if layers[0].has_experts:
        moe = common.read_moe(config, "moe_intermediate_size", ScaledRouter(), "top_k_experts")
    return common.read_architecture(
        config,
        layers,
        moe,
        "hidden_activation",
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_cap=config.get("final_logit_softcapping", float, None),
        sandwich_norms=True,
    )


def _with_one_rope_section(config: Config) -> Config:
    """`rope_parameters` and `rope_scaling` each have a part for each kind of layer."""
    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    if not scaling.values.keys() <= _DEFAULT_ROPE.keys():
        raise UserError(
            f"rope_scaling in {config.origin} does not say which layers it is for; "
            f"put it in rope_parameters, under {FULL} or {SLIDING}"
        )
    joined = {
        kind: common.joined_rope(parameters.section(kind), scaling.section(kind)).values or default
        for kind, default in _DEFAULT_ROPE.items()
    }
    return Config({**config.values, "rope_parameters": joined, "rope_scaling": None}, config.origin)


def _refuse_variants(config: Config) -> None:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if config.get(key, int, 0):
            raise UserError(
                f"{config.origin} sets {key}, as Gemma 4 E2B and E4B do, which is not supported; use 26B-A4B or 31B"
            )
    if config.get("use_bidirectional_attention", str, None) == "all":
        raise UserError(f"{config.origin} sets use_bidirectional_attention=all; only causal models are supported")


def _read_layer(config: Config, index: int, kind: str) -> LayerSpec:
    shares_kv = kind == FULL and config.get("attention_k_eq_v", bool, False)
    own = {int(key): value for key, value in config.section("per_layer_config").values.items()}.get(index, {})
    if kind == FULL:
        older = {
            "head_dim": config.get("global_head_dim", int, None if "per_layer_config" in config.values else 512),
            "num_key_value_heads": config.get("num_global_key_value_heads", int, None) if shares_kv else None,
        }
        own = Config(own, config.origin).joined(older, "per_layer_config and the global_ settings").values
    config = Config(own, config.origin).with_defaults(**config.values)
    attention = common.read_attention(
        config,
        config.section("rope_parameters").section(kind),
        scale=1.0,
        window=config.count("sliding_window", 512) if kind == SLIDING else None,
        qk_norm=True,
        v_norm=True,
        values_from_keys=shares_kv,
    )
    return LayerSpec(attention, config.count("intermediate_size"), config.get("enable_moe_block", bool, False))


def _from_gguf(header: Header) -> dict[str, Any]:
    """As the released config, with a `text_config`, so that an adapter's tensors get the same names."""
    metadata, config = header.metadata, header.usual_config()
    slides, factors = metadata.require("attention.sliding_window_pattern", list), metadata.require(ROPE_FACTORS, list)
    turning = factors.count(1)
    if not factors or any(factor < 1e20 for factor in factors[turning:]):
        raise UserError(f"{ROPE_FACTORS} in {metadata.origin} is not that of a proportional RoPE; convert it again")
    if isinstance(kv_heads := config.pop("num_key_value_heads", None), int | None):
        kv_heads = [kv_heads] * len(slides)
    sizes = metadata.count("attention.key_length"), metadata.count("attention.key_length_swa")
    layers = enumerate(zip(slides, kv_heads, strict=False))
    last = f"blk.{len(slides) - 1}"
    config |= header.renamed(
        top_k_experts="expert_used_count",
        final_logit_softcapping="final_logit_softcapping",
        hidden_size_per_layer_input="embedding_length_per_layer_input",
        num_kv_shared_layers="attention.shared_kv_layers",
    ) | {
        "layer_types": [SLIDING if each else FULL for each in slides],
        "per_layer_config": {str(n): {"head_dim": sizes[bool(s)], "num_key_value_heads": kv} for n, (s, kv) in layers},
        "attention_k_eq_v": not header.shapes.keys() & {f"{last}.attn_v.weight", f"{last}.attn_qkv.weight"},
        "enable_moe_block": f"{last}.ffn_gate_inp.weight" in header.shapes,
        "rope_parameters": {
            SLIDING: {"rope_theta": metadata.get("rope.freq_base_swa", float, 1e4)},
            FULL: config["rope_parameters"]
            | {"rope_type": "proportional", "partial_rotary_factor": turning / len(factors)},
        },
    }
    return {"text_config": config}


_GGUF_NAMES = {
    **GGUF_NAMES,
    "attention_out_norm": ("post_attention_norm",),
    "mlp_out_norm": ("post_ffw_norm_1",),
    "moe_norm": ("pre_ffw_norm_2",),
    "moe_out_norm": ("post_ffw_norm_2",),
    "ffn_out_norm": ("post_ffw_norm",),
    "moe.input_scale": ("ffn_gate_inp.scale",),
    "moe.expert_scale": ("ffn_down_exps.scale",),
    "output_scale": ("layer_output_scale.weight",),
}

FAMILY = common.Family(
    name="gemma4",
    model_types=("gemma4", "gemma4_text"),
    read=_read,
    names={
        **common.LAYER_NAMES,
        "attention_out_norm": ("post_attention_layernorm",),
        "mlp_norm": ("pre_feedforward_layernorm",),
        "mlp_out_norm": ("post_feedforward_layernorm_1",),
        "moe_norm": ("pre_feedforward_layernorm_2",),
        "moe_out_norm": ("post_feedforward_layernorm_2",),
        "ffn_out_norm": ("post_feedforward_layernorm",),
        "moe.router": ("router.proj",),
        "moe.input_scale": ("router.scale",),
        "moe.expert_scale": ("router.per_expert_scale",),
        "output_scale": ("layer_scalar",),
    },
    fused_experts=(common.fused("experts"),),
    separate_experts=(common.separate("experts"),),
    gguf=GgufForm("gemma4", _from_gguf, _GGUF_NAMES, rope_factors=True),
)
