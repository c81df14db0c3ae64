"""A LoRA adapter on the host, in the one form that training, PEFT files, merging and serving all convert through."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common import checksums
from ...common.errors import UserError
from ..architecture import Architecture, Axis
from ..hf.adapter_chat import AdapterChat
from ..weights.identity import Identity
from ..weights.weight_formats import WeightFormats

EXPERTS_GATE_UP = "moe.experts.gate_up"  # One A for both, as in PEFT; B's outputs are the gate's, then the up's.
EXPERTS_DOWN = "moe.experts.down"

_log = logging.getLogger(__name__)


class Factors(NamedTuple):
    """They add `scale * (x @ a.T) @ b` to a matrix's output. Those of experts have a leading axis E."""

    a: Any  # [r, inputs]
    b: Any  # [r, outputs]
    scale: float


class Target(NamedTuple):
    """A matrix that can be adapted."""

    input_axis: Axis
    output_axis: Axis
    experts: int | None = None

    @property
    def inputs(self) -> int:
        return self.input_axis.size

    @property
    def outputs(self) -> int:
        return self.output_axis.size * self.output_axis.sections

    def axes(self, rank: int) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
        """Of `Factors.a` and `Factors.b`."""
        leading = (*([] if self.experts is None else [Axis("experts", self.experts)]), Axis(None, rank))
        return (*leading, self.input_axis), (*leading, self.output_axis)

    def shapes(self, rank: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(axis.size * axis.sections for axis in axes) for axes in self.axes(rank))


def layer_targets(architecture: Architecture, layer: int) -> dict[str, Target]:
    """By name. A `Linear` is named by its path in the `Layer`."""
    spec, hidden, moe = architecture.layers[layer], Axis("hidden", architecture.hidden), architecture.moe
    targets = {name: Target(*axes) for name, axes in architecture.dense_matrices(spec).items()}
    if moe and spec.has_experts:
        width = Axis("width", moe.width)
        targets[EXPERTS_GATE_UP] = Target(hidden, width._replace(sections=2), moe.experts)
        targets[EXPERTS_DOWN] = Target(width, hidden, moe.experts)
    return targets


class BaseModel(NamedTuple):
    """Where the model that an adapter was trained on is to be found, as `open_model` takes it."""

    name: str
    revision: str | None = None
    tokenizer: str | None = None

    def unless_given(self, name: str | None, revision: str | None, tokenizer: str | None) -> "BaseModel":
        """The user's choices win. Naming the same model again does not unpin it."""
        pinned = self.revision if name in (None, self.name) else None
        return BaseModel(name or self.name, revision or pinned, tokenizer or self.tokenizer)


@dataclasses.dataclass(frozen=True)
class Adapter:
    factors: Mapping[tuple[int, str], Factors]  # float32, by layer and target. Each has its own rank and scale.
    origin: str  # Where it was read from, for errors.
    base: BaseModel | None = None
    formats: WeightFormats | None = None  # Of that model, if they are known.
    model: Identity | None = None  # Of that model. Only a run knows it.
    chat: AdapterChat = dataclasses.field(default_factory=AdapterChat)

    @property
    def checksum(self) -> str:
        """Of its factors."""
        each = sorted(self.factors.items())
        return checksums.of_json([(key, *map(checksums.of_array, (a, b)), float(scale)) for key, (a, b, scale) in each])

    def other_format(self, used: WeightFormats, merging: bool = False) -> str | None:
        """A warning, if it was trained on weights of another format. It still works with these, if less exactly."""
        if (trained := self.formats) is None or trained == used:
            return None
        was, now = trained.contrast(used)
        now, use = (f"is merged into {now} ones", "use --adapter with") if merging else (f"these are {now}", "use")
        changed = {flag: value for flag, value in trained.flags.items() if value != used.flags[flag]}
        wanted = [f"--model={self.base.name}" if self.base else "its --model"] * (trained.encodings != used.encodings)
        wanted += [f"{flag}={value}" for flag, value in changed.items() if value]
        fixes = [f"{use} {' '.join(wanted)}"] * bool(wanted)
        fixes += [f"leave out {flag}" for flag, value in changed.items() if not value]
        return f"{self.origin} was trained on {was}, but {now}; for the model that it learnt on, {' and '.join(fixes)}"

    def warn_of_other_format(self, used: WeightFormats) -> None:
        if warning := self.other_format(used):
            _log.warning(warning)

    def check(self, architecture: Architecture) -> None:
        """Refuses an adapter that was made for another model."""
        fix = f"use it with --model={self.base.name}" if self.base else "use it with the model it was made for"
        for (layer, name), (a, b, _) in self.factors.items():
            target = layer_targets(architecture, layer).get(name) if layer < len(architecture.layers) else None
            if target is None:
                raise UserError(f"{self.origin} adapts {name} in layer {layer}, which this model lacks; {fix}")
            if (a.shape, b.shape) != (expected := target.shapes(a.shape[-2])):
                raise UserError(
                    f"{self.origin} has factors {a.shape} and {b.shape} for {name} in layer {layer}, "
                    f"but this model needs {expected[0]} and {expected[1]}; {fix}"
                )
