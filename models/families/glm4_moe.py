"""GLM-4.5, 4.6 and 4.7, with GLM-4.5-Air."""

from typing import Any

from ...common.errors import UserError
from ..architecture import Architecture, LayerSpec, Mixer, MoeSpec
from ..hf.config import Config
from ..network.routers import SigmoidRouter
from . import common
from .gguf import GGUF_NAMES, GgufForm, Header

_SIGMOID = 2  # Among llama.cpp's gating functions.


def _read(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=131072, rms_norm_eps=1e-5, num_experts_per_tok=8)
    rope = common.rope_parameters(config, theta=1e4).with_defaults(partial_rotary_factor=0.5)
    traits = {"qk_norm": config.get("use_qk_norm", bool, False), "output_bias": False}
    return with_shared_experts(config, common.read_attention(config, rope, None, partial_rope=True, **traits))


def with_shared_experts(config: Config, mixer: Mixer) -> Architecture:
    """A few dense layers, and then layers whose MLP is an expert that every token takes."""
    moe, count, dense = (
        _read_moe(config),
        config.count("num_hidden_layers"),
        config.get("first_k_dense_replace", int, 1),
    )
    kinds = config.get("mlp_layer_types", list, ["dense" if index < dense else "sparse" for index in range(count)])
    if len(kinds) != count or any(kind not in ("dense", "sparse") for kind in kinds):
        raise UserError(f"mlp_layer_types in {config.origin} must be {count} of dense and sparse")
    sparse = LayerSpec(mixer, config.get("n_shared_experts", int, 1) * moe.width or None, has_experts=True)
    layers = [sparse if x == "sparse" else LayerSpec(mixer, config.count("intermediate_size"), False) for x in kinds]
    return common.read_architecture(config, layers, moe)


def _read_moe(config: Config) -> MoeSpec:
    router = SigmoidRouter(
        config.count("n_group", 1),
        config.count("topk_group", 1),
        config.get("norm_topk_prob", bool, True),
        config.get("routed_scaling_factor", float, 1.0),
    )
    named = config.joined({"num_experts": config.get("n_routed_experts", int, None)}, "The counts of experts")
    moe = common.read_moe(named, "moe_intermediate_size", router)
    size, rest = divmod(moe.experts, router.groups)
    if rest or size < 2 or router.kept_groups > router.groups or moe.top_k > router.kept_groups * size:
        raise UserError(
            f"{config.origin} cannot choose {moe.top_k} of {moe.experts} experts from {router.kept_groups} of "
            f"{router.groups} equal groups; check n_group and topk_group"
        )
    return moe


def routing_from_gguf(header: Header) -> dict[str, Any]:
    """The config, but for the mixer's part."""
    metadata = header.metadata
    if (gating := metadata.get("expert_gating_func", int, _SIGMOID)) != _SIGMOID:
        raise UserError(f"{metadata.origin} sets expert_gating_func to {gating}, which is not supported")
    config = header.usual_config() | header.renamed(
        n_shared_experts="expert_shared_count",
        n_group="expert_group_count",
        topk_group="expert_group_used_count",
        first_k_dense_replace="leading_dense_block_count",
        routed_scaling_factor="expert_weights_scale",
        norm_topk_prob="expert_weights_norm",
    )
    return config | {"num_hidden_layers": header.main_layers()}


def _from_gguf(header: Header) -> dict[str, Any]:
    config = routing_from_gguf(header)
    return config | {
        "use_qk_norm": "blk.0.attn_q_norm.weight" in header.shapes,
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
    }


GGUF_EXPERT_NAMES = {
    **GGUF_NAMES,
    **common.GGUF_SHARED_NAMES,
    "moe.choice_bias": ("exp_probs_b.bias",),
}
_GGUF_NAMES = GGUF_EXPERT_NAMES | dict.fromkeys(["mlp_norm", "moe_norm"], ("post_attention_norm",))

FAMILY = common.Family(
    name="glm4_moe",
    model_types=("glm4_moe",),
    read=_read,
    names={
        **common.LAYER_NAMES,
        common.SHARED: ("mlp.shared_experts",),
        "moe.router": ("mlp.gate",),
        "moe.choice_bias": ("mlp.gate.e_score_correction_bias",),
        "drafter.embedding_norm": ("enorm",),
        "drafter.hidden_norm": ("hnorm",),
        "drafter.projection": ("eh_proj",),
        "drafter.norm": ("shared_head.norm",),
    },
    separate_experts=(common.separate("mlp.experts"),),
    gguf=GgufForm("glm4moe", _from_gguf, _GGUF_NAMES),
    drafter="layers.{}.",
)
