"""What the decoder needs to know about a model, whatever its family."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

from ..kernels.formats.coded import Encoding
from ..kernels.numerics import Activation

# A layer and the path of a parameter in it, or one of `EXPERT_MATRICES`; or None and `embedding` or `head`.
type MatrixKey = tuple[int | None, str]

EXPERT_MATRICES = "experts.gate", "experts.up", "experts.down"  # All the experts of a layer have the same encodings.


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # One for each pair (i, i + D / 2).
    magnitude: float = 1.0


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """Layers with equal specs share one KV cache and one page table."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int | None = None
    bias: bool = False
    qk_norm: bool = False
    v_norm: bool = False  # Without a learnt scale.
    values_from_keys: bool = False  # No value projection: values are the keys before their norm and RoPE.


@dataclasses.dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    width: int
    renormalise: bool = True  # The chosen experts' probabilities sum to one.
    scaled_router: bool = False  # The router has its own input norm, and a learnt scale for each expert.


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp_width: int | None  # Of the dense MLP, if there is one.
    has_experts: bool


class Segment(NamedTuple):
    """Layers `first` onward repeat `pattern`, and run as one scan."""

    first: int
    pattern: tuple[LayerSpec, ...]
    repeats: int

    @property
    def runs(self) -> list[tuple[int, ...]]:
        """For each run of equal layers in the pattern, its layers in all repeats. A run is an inner scan."""
        starts = range(self.first, self.first + self.repeats * len(self.pattern), len(self.pattern))
        runs = (list(places) for _, places in itertools.groupby(range(len(self.pattern)), self.pattern.__getitem__))
        return [tuple(start + place for start in starts for place in places) for places in runs]


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    moe: MoeSpec | None
    activation: Activation
    norm_epsilon: float
    max_positions: int
    tied_head: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    sandwich_norms: bool = False  # Every branch's output has a norm too, and every layer a learnt output scale.
    encodings: tuple[tuple[MatrixKey, Encoding], ...] = ()  # Of the matrices that are quantised.

    @functools.cached_property
    def encoding_of(self) -> dict[MatrixKey, Encoding]:
        return dict(self.encodings)

    @property
    def attention_kinds(self) -> tuple[AttentionSpec, ...]:
        return tuple(dict.fromkeys(layer.attention for layer in self.layers))

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(index for index, layer in enumerate(self.layers) if layer.has_experts)

    @property
    def routing_sizes(self) -> tuple[int, int, int]:
        """The layers with experts, the experts in each, and a token's choices. All are zero for a dense model."""
        return (len(self.expert_layers), self.moe.experts, self.moe.top_k) if self.moe else (0, 0, 0)

    def layers_of(self, kind: AttentionSpec) -> tuple[int, ...]:
        return tuple(index for index, layer in enumerate(self.layers) if layer.attention == kind)

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The layers as repeating groups, chosen greedily so that few layer bodies are compiled."""
        segments: list[Segment] = []
        first = 0
        while first < len(self.layers):
            rest = self.layers[first:]
            best = Segment(first, rest[:1], 1)
            for period in range(1, len(rest) // 2 + 1):
                repeats = 1
                while rest[repeats * period : (repeats + 1) * period] == rest[:period]:
                    repeats += 1
                if (repeats - 1) * period > (best.repeats - 1) * len(best.pattern):
                    best = Segment(first, rest[:period], repeats)
            segments.append(best)
            first += best.repeats * len(best.pattern)
        return tuple(segments)

    @property
    def stacked_layers(self) -> list[tuple[int, ...]]:
        """The layers of each of `Decoder.stacks`."""
        return [layers for segment in self.segments for layers in segment.runs]
