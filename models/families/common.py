"""What the families share: the shape of a family, usual tensor names, and usual config keys."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ...common.errors import UserError
from ...kernels.numerics import GELU_TANH, SILU
from ..architecture import Architecture, LayerSpec, MatrixKey, MoeSpec, Router
from ..hf.config import Config
from ..network.attention import AttentionSpec
from ..state import Pages
from .gguf import GgufForm
from .rope import read_rope

type Names = Mapping[str, tuple[str, ...]]

# A module's or parameter's path in our layer, and the names it may have in a checkpoint's layer.
LAYER_NAMES: Names = {
    "attention_norm": ("input_layernorm",),
    "attention": ("self_attn",),
    "mlp_norm": ("post_attention_layernorm",),
    "mlp": ("mlp",),
    "moe_norm": ("post_attention_layernorm",),
}
# The same for the decoder's own.
OWN_NAMES: Names = {"embedding": ("embed_tokens.weight",), "norm": ("norm",), "head": ("lm_head.weight",)}

SHARED = "shared"  # Stands for `mlp` in a layer with experts, if a family names that otherwise than a dense layer's.
GGUF_SHARED_NAMES: Names = {f"{SHARED}.{name}_proj": (f"ffn_{name}_shexp",) for name in ("gate", "up", "down")}

SLIDING, FULL = "sliding_attention", "full_attention"

_DRAFTER_KEYS = "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers"
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def fused(module: str) -> tuple[str, str]:
    return f"{module}.gate_up_proj", f"{module}.down_proj"


@dataclasses.dataclass(frozen=True)
class Family:
    """A config reader and a weight mapping.

    Attributes:
      names: As `LAYER_NAMES`. The longest path that begins a parameter's is replaced.
      fused_experts: Possible names of a layer's two tensors [E, 2F, H] (gate, then up) and [E, H, F]. One must be
        that of transformers 5, which PEFT uses even if checkpoints keep each expert apart.
      separate_experts: Possible names of one expert's gate, up and down, with `{}` for its number.
      alternating: Fused gates and ups take turns, as do their biases, and unquantised matrices are [inputs, outputs].
      drafter: The prefix of its drafting layer, with `{}` for that layer's number, if the family may have one.
        `names` or `own_names` then has the parts of `Drafter`.
    """

    name: str
    model_types: tuple[str, ...]
    read: Callable[[Config], Architecture]
    names: Names
    fused_experts: tuple[tuple[str, str], ...] = (fused("mlp.experts"),)
    separate_experts: tuple[tuple[str, str, str], ...] = ()
    alternating: bool = False
    gguf: GgufForm | None = None
    own_names: Names = dataclasses.field(default_factory=lambda: OWN_NAMES)
    drafter: str | None = None

    def prefix(self, architecture: Architecture, layer: int) -> str:
        return (self.drafter if self.drafter and layer == architecture.drafter else "layers.{}.").format(layer)

    def tensor_names(self, architecture: Architecture, key: MatrixKey) -> list[str]:
        """What a parameter may be called in a checkpoint, without the prefix of the whole text model."""
        layer, path = key
        if layer is None or any(path.startswith(own) for own in self.own_names if own.startswith("drafter.")):
            return spellings(self.own_names, None, path)
        names = spellings(self.names, architecture.layers[layer], path)
        return [self.prefix(architecture, layer) + name for name in names]

    def with_drafter(self, config: Config, architecture: Architecture) -> Architecture:
        """If the config has drafting layers, with the first. It is like the last layer with pages and any experts."""
        text, has_experts = text_part(config, tied_head=False), architecture.moe is not None
        alike = [x for x in architecture.layers if isinstance(x.mixer.state, Pages) and x.has_experts == has_experts]
        if not (self.drafter and alike and any(text.get(key, int, 0) > 0 for key in _DRAFTER_KEYS)):
            return architecture
        drafter = dataclasses.replace(alike[-1], ngrams=None, drafts=True)
        return dataclasses.replace(architecture, layers=(*architecture.layers, drafter))


def spellings(names: Names, layer: LayerSpec | None, path: str) -> list[str]:
    """What the module or parameter at `path` in our layer, or outside the layers, may be called in a file."""
    if layer and layer.has_experts and path.startswith("mlp.") and any(key.startswith(SHARED) for key in names):
        path = SHARED + path.removeprefix("mlp")
    ours = max((key for key in names if f"{path}.".startswith(f"{key}.")), key=len)
    return [theirs + path.removeprefix(ours) for theirs in names[ours]]


def separate(
    module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> tuple[str, str, str]:
    return f"{module}.{{}}.{gate}.weight", f"{module}.{{}}.{up}.weight", f"{module}.{{}}.{down}.weight"


def text_part(config: Config, tied_head: bool) -> Config:
    """The text model's settings, which a multimodal config nests. `tied_head` holds if neither level says."""
    if "text_config" not in config.values:
        return config
    tied_head = config.get("tie_word_embeddings", bool, tied_head)
    return config.section("text_config").with_defaults(tie_word_embeddings=tied_head)


def rope_parameters(config: Config, theta: float) -> Config:
    """transformers 5 has `rope_parameters`; 4 has `rope_theta` and `rope_scaling`. A config may have them all."""
    section = joined_rope(config.section("rope_parameters"), config.section("rope_scaling"))
    outside = {key: config.get(key, float, None) for key in ("rope_theta", "partial_rotary_factor")}
    return section.joined(outside, "The RoPE section and the top level").with_defaults(rope_theta=theta)


def joined_rope(parameters: Config, scaling: Config) -> Config:
    """People add a scaling to a config that transformers 5 saved, whose type `default` only says that it had none."""

    def typed(section: Config) -> Config:
        kinds = [section.get(key, str, None) for key in ("rope_type", "type")]
        new, old = (None if kind == "default" else kind for kind in kinds)
        values = {**section.values, "rope_type": new, "type": None}
        return Config(values, section.origin).joined({"rope_type": old}, "rope_type and type")

    return typed(parameters).joined(typed(scaling).values, "rope_parameters and rope_scaling")


def read_attention(
    config: Config, rope: Config, scale: float | None = None, partial_rope: bool = False, **traits: Any
) -> AttentionSpec:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_size = config.count("head_dim", config.count("hidden_size") // heads)
    if heads % kv_heads or head_size % 2:
        raise UserError(f"{config.origin} has {heads} heads of size {head_size} over {kv_heads} key/value heads")
    bias = config.get("attention_bias", bool, False)
    return AttentionSpec(
        heads,
        kv_heads,
        head_size,
        scale=head_size**-0.5 if scale is None else scale,
        rope=read_rope(rope, head_size, config.count("max_position_embeddings"), partial_rope),
        **{"bias": bias, "output_bias": bias} | traits,
    )


def by_layer_type[T](
    config: Config, is_other: Callable[[int], object], other: T, full: T, name: str = SLIDING
) -> list[T]:
    """Full attention or the `other` kind, of that `name`, for each layer. `is_other` decides if the config does not."""
    count = config.count("num_hidden_layers")
    kinds = config.get("layer_types", list, [name if is_other(layer) else FULL for layer in range(count)])
    if len(kinds) != count or any(kind not in (name, FULL) for kind in kinds):
        raise UserError(f"layer_types in {config.origin} must be {count} of {name} and {FULL}")
    return [other if kind == name else full for kind in kinds]


def read_moe(config: Config, width_key: str, router: Router, top_k_key: str = "num_experts_per_tok") -> MoeSpec:
    both = {"num_experts": config.get("num_local_experts", int, 0) or None}
    experts = config.joined(both, "num_experts and num_local_experts").count("num_experts")
    top_k = config.count(top_k_key)
    if top_k > experts:
        raise UserError(f"{top_k_key} in {config.origin} is {top_k}, but there are only {experts} experts")
    return MoeSpec(experts, top_k, config.count(width_key), router)


def read_architecture(
    config: Config, layers: list[LayerSpec], moe: MoeSpec | None, activation_key: str = "hidden_act", **traits: Any
) -> Architecture:
    activation = config.get(activation_key, str, "silu")
    if activation not in _ACTIVATIONS:
        raise UserError(
            f"The activation {activation!r} in {config.origin} is not supported; use {', '.join(_ACTIVATIONS)}"
        )
    # People add YaRN to a config to reach further, and leave `max_position_embeddings` as it was.
    rope = rope_parameters(config, theta=0)
    reach = rope.get("original_max_position_embeddings", int, 0) * rope.get("factor", float, 1.0)
    return Architecture(
        vocabulary=config.count("vocab_size"),
        hidden=config.count("hidden_size"),
        layers=tuple(layers),
        moe=moe if any(layer.has_experts for layer in layers) else None,
        activation=_ACTIVATIONS[activation],
        norm_epsilon=config.get("rms_norm_eps", float, 1e-6),
        max_positions=max(config.count("max_position_embeddings"), int(reach)),
        tied_head=config.get("tie_word_embeddings", bool, False),
        **traits,
    )
