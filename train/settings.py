"""What a fine-tuning run is asked to do."""

import dataclasses
import difflib
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..common.errors import UserError
from ..common.options import BLOCKS, DATA, LORA, RUN, TRAINING
from ..models.architecture import Architecture
from ..models.loading.options import ModelOptions
from ..models.lora.adapter import EXPERTS_DOWN, EXPERTS_GATE_UP, Target, layer_targets
from .data import Data
from .objectives import OBJECTIVES, Objective, objective_named

TRACKERS = ("wandb", "mlflow")
SCHEDULES = ("cosine", "linear", "constant")
MICRO_BATCH_TOKENS = 2048
LEARNING_RATES = {"lora": 2e-4, "blocks": 5e-5}  # The default for each value of --tune.
_MOST_WARMUP_STEPS = 100

_LATENT = "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"
_RECURRENT = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"
_ATTENTION = {name: (f"attention.{name}",) for name in ("q_proj", "k_proj", "v_proj", "o_proj", *_LATENT, *_RECURRENT)}
_MLP = {f"{name}_proj": (f"mlp.{name}_proj",) for name in ("gate", "up", "down")}
# What each word of --lora_targets stands for.
TARGET_WORDS: dict[str, tuple[str, ...]] = {
    "attention": sum(_ATTENTION.values(), ()),
    "mlp": sum(_MLP.values(), ()),
    "experts": (EXPERTS_GATE_UP, EXPERTS_DOWN),
    "router": ("moe.router",),
    **_ATTENTION,
    **_MLP,
    "experts.gate_up_proj": (EXPERTS_GATE_UP,),
    "experts.down_proj": (EXPERTS_DOWN,),
}


class Adapted(NamedTuple):
    """A matrix that is trained."""

    target: Target
    rank: int
    scale: float


@dataclasses.dataclass(frozen=True)
class LoraSettings:
    lora_targets: tuple[str, ...] | None = LORA.option(
        None, "Of attention, mlp, experts, router, q_proj... Default: all but the router."
    )
    lora_rank: int = LORA.option(8, "The rank of LoRA's factors.")
    expert_rank: int | None = LORA.option(None, "The rank of each expert's factors. Default: --lora_rank.")
    lora_alpha: float = LORA.option(16.0, "The factors' product is scaled by this over their rank.")
    lora_dropout: float = LORA.option(0.0, "The share of the factors' inputs that is dropped.")

    def __post_init__(self) -> None:
        _require(self, "at least 1", ["lora_rank", "expert_rank"], least=1)
        _require(self, "above 0", ["lora_alpha"], least=math.ulp(0))
        _require(self, "at least 0 and below 1", ["lora_dropout"], least=0, below=1)
        if self.lora_targets == ():
            raise UserError("--lora_targets is empty; name some of attention, mlp, experts and router")
        for word in self.lora_targets or ():
            if word not in TARGET_WORDS:
                close = difflib.get_close_matches(word, list(TARGET_WORDS), n=1)
                fix = f"did you mean {close[0]}? " if close else ""
                raise UserError(
                    f"There is no LoRA target {word!r}; {fix}--lora_targets takes {', '.join(TARGET_WORDS)}"
                )

    def adapted(self, architecture: Architecture, layer: int) -> dict[str, Adapted]:
        """By target name."""
        names = {name for word in self.lora_targets or ("attention", "mlp", "experts") for name in TARGET_WORDS[word]}
        adapted = {}
        for name, target in layer_targets(architecture, layer).items():
            if name in names:
                rank = self.expert_rank if target.experts and self.expert_rank else self.lora_rank
                adapted[name] = Adapted(target, rank, self.lora_alpha / rank)
        return adapted

    def all_adapted(self, architecture: Architecture) -> dict[tuple[int, str], Adapted]:
        """By layer and target name. Refuses a word of `lora_targets` that would train nothing."""
        layers = range(len(architecture.layers))
        found = {(layer, name): one for layer in layers for name, one in self.adapted(architecture, layer).items()}
        for word in self.lora_targets or ():
            if not any(name in TARGET_WORDS[word] for _, name in found):
                is_mlp = architecture.moe and TARGET_WORDS[word][0].startswith("mlp.")
                fix = "it has no dense MLP, so write `experts` instead" if is_mlp else "leave it out"
                raise UserError(f"--lora_targets names {word}, which this model lacks; {fix}")
        return found


@dataclasses.dataclass(frozen=True)
class Recipe:
    """With the model and the data, this decides every bit of the result."""

    steps: int = TRAINING.option(0, "Optimiser steps. Default: --epochs decides.")  # 0 until it has.
    epochs: float = TRAINING.option(3.0, "Passes over the data, if --steps is not given.")
    lora: LoraSettings = dataclasses.field(default_factory=LoraSettings)
    batch_size: int = TRAINING.option(2, "Sequences of --max_length tokens in a step.")
    micro_batch_size: int | None = TRAINING.option(
        None, f"Sequences in one pass of each rank; a step sums passes. Default: up to {MICRO_BATCH_TOKENS:,} tokens."
    )
    learning_rate: float = TRAINING.option(
        None, "AdamW's peak rate. Default: {lora:g} for LoRA, and {blocks:g} for blocks.".format(**LEARNING_RATES)
    )
    schedule: str = TRAINING.option("cosine", f"The rate after warm-up: {', '.join(SCHEDULES)}.")
    warmup_steps: int | None = TRAINING.option(None, f"Default: a tenth of the steps, at most {_MOST_WARMUP_STEPS}.")
    weight_decay: float = TRAINING.option(0.0, "AdamW's decay of the factors, or of a block's matrices.")
    max_grad_norm: float = TRAINING.option(1.0, "Gradients are clipped to this norm; 0 for never.")
    router_loss: float = TRAINING.option(0.0, "The weight of the router's balance loss.")
    seed: int = TRAINING.option(0, "For the first factors, the order of the data, dropout and rounding.")
    objective: str = TRAINING.option("sft", "sft learns answers, and dpo preferences.", choices=tuple(OBJECTIVES))
    dpo_beta: float = TRAINING.option(0.1, "How firmly DPO holds the model to what it was.")
    tune: str = TRAINING.option(
        "lora", "lora trains an adapter, and blocks all the weights, a block at a time.", choices=tuple(LEARNING_RATES)
    )
    block_layers: int = BLOCKS.option(1, "The layers in a block.")
    block_steps: int = BLOCKS.option(20, "The steps in a block's turn.")

    def __post_init__(self) -> None:
        if self.tune not in LEARNING_RATES:
            raise UserError(f"--tune={self.tune} is not known; use {' or '.join(LEARNING_RATES)}")
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", LEARNING_RATES[self.tune])
        for name in () if self.tunes_weights else ("block_layers", "block_steps"):
            if getattr(self, name) != getattr(Recipe, name):
                raise UserError(f"--{name} is for --tune=blocks; add that, or leave it out")
        _require(self, "at least 1", ["batch_size", "micro_batch_size", "block_layers", "block_steps"], least=1)
        _require(self, "above 0", ["epochs", "learning_rate", "dpo_beta"], least=math.ulp(0))
        _require(self, "at least 0", ["steps", "warmup_steps", "weight_decay", "max_grad_norm", "router_loss"], least=0)
        _require(self, "at least 0 and below 2**32", ["seed"], least=0, below=2**32)
        _ = self.goal  # Making it checks its name.
        if self.schedule not in SCHEDULES:
            raise UserError(f"There is no schedule {self.schedule!r}; use {', '.join(SCHEDULES)}")
        if self.batch_size % (self.micro_batch_size or 1):
            raise UserError(
                f"--micro_batch_size={self.micro_batch_size} does not divide --batch_size={self.batch_size}; "
                f"use one of {', '.join(map(str, _divisors(self.batch_size)))}"
            )

    @property
    def tunes_weights(self) -> bool:
        return self.tune != "lora"

    def check(self, architecture: Architecture, options: ModelOptions) -> None:
        """Refuses a model that cannot be trained so."""
        if not self.tunes_weights:
            self.lora.all_adapted(architecture)
            return
        if self.block_layers > (layers := len(architecture.layers)):
            raise UserError(f"--block_layers={self.block_layers} is more than the model has; use at most {layers}")
        why = "--tune=blocks cannot train quantised weights, since rounding them again would lose the updates"
        if architecture.encodings:
            raise UserError(f"{why}, and this model's are; give --model its bfloat16 release, or use --tune=lora")
        for name in ("weight_dtype", "expert_dtype"):
            if getattr(options, name):
                raise UserError(f"{why}; leave out --{name}, or use --tune=lora")
        if options.pack_experts:
            raise UserError("--tune=blocks writes over the experts, which may then not pack; leave out --pack_experts")

    @property
    def goal(self) -> Objective:
        return objective_named(self.objective, self)

    @property
    def warmup(self) -> int:
        return min(self.steps // 10, _MOST_WARMUP_STEPS) if self.warmup_steps is None else self.warmup_steps

    def micro_rows(self, length: int, ranks: int = 1) -> int:
        """On each rank. It changes rounding, so the default must not depend on the memory budget."""
        most = self.micro_batch_size or MICRO_BATCH_TOKENS // length
        return max((rows for rows in _divisors(self.rank_rows(ranks)) if rows <= most), default=1)

    def rank_rows(self, ranks: int) -> int:
        return -(-self.batch_size // ranks)


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Where a run reads and writes, and how often."""

    data: Data = DATA.option(  # noqa: RUF009 - it makes a field
        dataclasses.MISSING,
        "A JSON Lines, JSON, CSV, Parquet or text file, a gs:// URL, a quoted pattern with *, or a hub dataset such as "
        "owner/name,config=C,split=S,revision=R. Of several, each may end with its share, as in a.jsonl,weight=3.",
        repeated=True,
    )
    output_dir: str = RUN.option("", "The run's folder or gs:// URL. A run that is there is resumed.")
    eval_data: Data | None = DATA.option(None, "Like --data, but only to evaluate on.", repeated=True)  # noqa: RUF009
    adapter: str | None = LORA.option(None, "A run or a PEFT adapter to start from.")
    eval_every: int = RUN.option(100, "Steps between evaluations; 0 for only the first and last.")
    checkpoint_every: int = RUN.option(100, "Steps between checkpoints; 0 for none by steps.")
    checkpoint_minutes: float = RUN.option(10.0, "The longest time between checkpoints; 0 for no limit.")
    keep_checkpoints: int = RUN.option(3, "Older ones are deleted.")
    stop_after: int | None = RUN.option(None, "Save and stop after this step, on the schedule of the whole run.")
    eval_fraction: float = DATA.option(0.0, "The share of --data's rows to hold out and evaluate on.")
    best_by: str | None = RUN.option(
        None, "The figure that picks the best checkpoint. Default: score, pattern_match, accuracy or exact_match."
    )
    report_to: tuple[str, ...] = RUN.option((), f"Also send the figures to {' or '.join(TRACKERS)}.")

    def __post_init__(self) -> None:
        _require(self, "at least 0 and below 1", ["eval_fraction"], least=0, below=1)
        if isinstance(self.eval_data, str | list) and self.eval_data in ("", [""]):  # A script's unset variable.
            object.__setattr__(self, "eval_data", None)
        if self.eval_fraction and self.eval_data is not None:
            raise UserError("--eval_fraction holds rows out, but --eval_data gives some already; keep one")
        if unknown := [name for name in self.report_to if name not in TRACKERS]:
            raise UserError(f"There is no tracker {unknown[0]!r}; --report_to takes {' and '.join(TRACKERS)}")
        _require(self, "at least 0", ["eval_every", "checkpoint_every", "checkpoint_minutes"], least=0)
        _require(self, "at least 1", ["keep_checkpoints", "stop_after"], least=1)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _require(settings: object, rule: str, names: Sequence[str], least: float, below: float = math.inf) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not least <= value < below:
            raise UserError(f"--{name}={value} is out of range; use a finite number that is {rule}")
