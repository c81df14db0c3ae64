"""What the decoder needs to know about a model, whatever its family."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
from jax.typing import DTypeLike

from ..kernels.backend import Backend
from ..kernels.formats.coded import Encoding
from ..kernels.numerics import Activation
from ..kernels.paged_attention.sequences import Sequences
from ..kernels.routing import Choices, Softmax
from .state import Blocks, Pages

# A layer and the path of a parameter in it, or one of `EXPERT_MATRICES`; or None and `embedding` or `head`.
type MatrixKey = tuple[int | None, str]

EXPERT_MATRICES = "experts.gate", "experts.up", "experts.down"  # All the experts of a layer have the same encodings.


class Axis(NamedTuple):
    """An axis of an array, as it is on one device with no mesh."""

    name: str | None  # In `layout.RULES`.
    size: int
    unit: int = 1  # It is cut only between these, such as heads.
    sections: int = 1  # It is so many matrices side by side, of `size` each, that are cut alike.


class MixerCost(NamedTuple):
    """Of one layer, apart from its matrices. A *pair* is a token and one of the keys that it reads."""

    width: int  # The values in a token's widest activation...
    traffic: int  # ...and those that it reads and writes between kernels.
    pair_flops: int
    key_values: int  # They are read by so many...
    tasks: int  # ...tasks side by side, in each of which a token fills...
    rows: int  # ...so many rows of a product.
    reach: int | None  # The most keys that a token reads.
    block_bytes: int = 0  # Of a recurrence's state, which stands for its one key, and is written as well as read.
    gathers: int = 0  # If each token reads keys of its own, how many a turn of XLA's loop takes.
    indexer: "MixerCost | None" = None  # Of the kernel that chooses those keys.

    @property
    def kernels(self) -> tuple["MixerCost", ...]:
        return (self, self.indexer) if self.indexer else (self,)

    def pairs(self, start: float, end: float) -> float:
        """Of a sequence's tokens from `start` to `end`."""
        first, last = (min(position, self.reach or position) for position in (start, end))
        return last * (end - (last - 1) / 2) - first * (start - (first - 1) / 2)


class Mixer(Protocol):
    """How a layer's tokens read earlier ones: a frozen value. Layers with equal ones share a cache and a page table."""

    @property
    def state(self) -> Pages | Blocks: ...

    def cost(self, training: bool) -> MixerCost: ...

    def matrices(self, hidden: Axis) -> dict[str, tuple[Axis, Axis]]: ...  # Each `Linear`'s inputs and outputs.

    # Its module is called as `Attention` is, with the encoded positions, and hands `inputs` to `Runtime.mix`.
    def build(self, declare: Callable[..., Any], hidden: Axis, epsilon: float) -> Any: ...
    def encode(self, positions: jax.Array) -> Any: ...

    # Both give the mixed tokens. `serve` also gives `cache`, with them in it. A step arranges once for all its layers.
    def arrange(self, sequences: Sequences, tokens: int, backend: Backend) -> Any: ...
    def serve(self, inputs: Any, cache: jax.Array, layer: jax.Array, arranged: Any, backend: Backend) -> Any: ...
    def train(self, inputs: Any, segments: jax.Array, backend: Backend) -> jax.Array: ...

    # The name of the op that it calls with the sizes that the op is built for, and why a back end lacks that op.
    def kernel(self, training: bool) -> tuple[str, tuple[Any, ...]]: ...
    def unsupported(self, dtype: DTypeLike, backend: Backend, training: bool) -> str | None: ...

    # One device's share, given its `size` of a logical axis, and why it cannot be shared among `tensor` devices.
    def part(self, size: Callable[[str, int], int]) -> Self: ...
    def why_indivisible(self, tensor: int) -> str | None: ...


class Router(Protocol):
    """How a token chooses its experts: a frozen value. `own` reads one of its `vectors`."""

    vector_dtype: ClassVar[DTypeLike | None] = None  # If it is not the model's.

    def vectors(self, hidden: int, experts: int) -> dict[str, int]:
        """The sizes of its parameters beside the matrix that gives the logits, by name."""
        return {}

    def input(self, own: Callable[[str], jax.Array], residual: jax.Array, epsilon: float) -> jax.Array | None:
        """What its matrix reads, if not what the experts do."""
        return None

    def choose(self, own: Callable[[str], jax.Array], logits: jax.Array, top_k: int) -> Softmax | Choices:
        """A rule that a kernel can apply, or else the choices themselves."""
        ...


@dataclasses.dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    width: int
    router: Router
    biased: bool = False  # The router and each expert's three matrices.


class Streams(NamedTuple):
    """A residual of a `number` of streams, which a gate of that `rank` mixes for each branch."""

    number: int
    rank: int

    def matrices(self, hidden: int) -> dict[str, tuple[Axis, Axis]]:
        """The inputs and outputs of each of a gate's."""
        wide, low = Axis("hidden", self.number * hidden), Axis(None, self.rank)
        return {"down": (wide, low), "up": (low, wide), "inject": (wide, Axis(None, self.number))}


class NgramSpec(NamedTuple):
    """Embeddings of the n-grams of 2 to `length` tokens that end at each token."""

    length: int
    heads: int  # Of all lengths. Each reads a row of the table, and they are side by side in...
    width: int  # ...so many values.
    taps: int  # Of the convolution after them.
    end_token: int
    earlier_tokens: Mixer
    earlier_values: Mixer

    def matrices(self, architecture: "Architecture") -> dict[str, tuple[Axis, Axis]]:
        outputs = {"key_proj": architecture.residual, "value_proj": architecture.hidden}
        return {name: (Axis(None, self.width), Axis("hidden", size)) for name, size in outputs.items()}


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    mlp_width: int | None  # Of the dense MLP, if there is one.
    has_experts: bool
    gated_mlp: bool = False  # The MLP's output is scaled by a sigmoid of its input.
    ngrams: NgramSpec | None = None
    drafts: bool = False  # It is no part of the model's answers, but guesses them. Only the last layer may.

    @property
    def mixers(self) -> tuple[Mixer, ...]:
        return (self.mixer, self.ngrams.earlier_tokens, self.ngrams.earlier_values) if self.ngrams else (self.mixer,)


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
    norm_offset: float = 0.0  # Added to the learnt scale of each norm around the layers' branches, and of the last.
    streams: Streams | None = None
    encodings: tuple[tuple[MatrixKey, Encoding], ...] = ()  # Of the matrices that are quantised.

    @property
    def residual(self) -> int:
        """The values that a token carries from layer to layer."""
        return self.hidden * (self.streams.number if self.streams else 1)

    @property
    def drafter(self) -> int | None:
        """The number of the drafting layer. A model has one only while it is served with speculation."""
        return len(self.layers) - 1 if self.layers[-1].drafts else None

    def dense_matrices(self, spec: LayerSpec) -> dict[str, tuple[Axis, Axis]]:
        """The inputs and outputs of each in such a layer, by its path in the `Layer`. A drafter's own are left out."""
        hidden = Axis("hidden", self.hidden)
        matrices = {f"attention.{name}": axes for name, axes in spec.mixer.matrices(hidden).items()}
        if spec.mlp_width:
            width = Axis("width", spec.mlp_width)
            matrices["mlp.gate_proj"] = matrices["mlp.up_proj"] = hidden, width
            matrices["mlp.down_proj"] = width, hidden
        if spec.gated_mlp:
            matrices["mlp.output_gate"] = hidden, Axis(None, 1)
        for name, axes in self.streams.matrices(self.hidden).items() if self.streams else ():
            matrices[f"attention_gate.{name}"] = matrices[f"mlp_gate.{name}"] = axes
        if spec.ngrams:
            matrices |= {f"ngrams.{name}": axes for name, axes in spec.ngrams.matrices(self).items()}
        if self.moe and spec.has_experts:
            matrices["moe.router"] = hidden, Axis(None, self.moe.experts)
        return matrices

    def without_drafter(self) -> "Architecture":
        if (drafter := self.drafter) is None:
            return self
        encodings = tuple(item for item in self.encodings if item[0][0] != drafter)
        return dataclasses.replace(self, layers=self.layers[:drafter], encodings=encodings)

    @functools.cached_property
    def encoding_of(self) -> dict[MatrixKey, Encoding]:
        return dict(self.encodings)

    @functools.cached_property
    def mixers(self) -> tuple[Mixer, ...]:
        return tuple(dict.fromkeys(mixer for layer in self.layers for mixer in layer.mixers))

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(index for index, layer in enumerate(self.layers) if layer.has_experts)

    @property
    def routing_sizes(self) -> tuple[int, int, int]:
        """The layers with experts, the experts in each, and a token's choices. All are zero for a dense model."""
        return (len(self.expert_layers), self.moe.experts, self.moe.top_k) if self.moe else (0, 0, 0)

    def layers_of(self, mixer: Mixer) -> tuple[int, ...]:
        return tuple(index for index, layer in enumerate(self.layers) if mixer in layer.mixers)

    @functools.cached_property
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
