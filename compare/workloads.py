"""What is asked of a machine. `plan` and `bench` read the same workload, and see the same arrivals."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..common.documents import Strict, find_document, one_or_many, read_yaml, validate
from ..common.errors import UserError
from ..common.places import expanded, is_url

if TYPE_CHECKING:
    from ..train.settings import Recipe

BUILT_IN_PROMPTS = ("text", "random")


# Requests a second. At `inf` all arrive at once; JSON has no such number, so it is text there, as vLLM writes it.
Rate = Annotated[
    float,
    pydantic.Field(gt=0, allow_inf_nan=True),
    pydantic.BeforeValidator(lambda rate: math.inf if rate in (".inf", "burst") else rate),
    pydantic.PlainSerializer(lambda rate: "inf" if rate == math.inf else rate, when_used="json"),
]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**32)]


class LatencyTarget(Strict):
    """In milliseconds. A request is good if it keeps every limit that is set."""

    ttft: PositiveFloat | None = None
    tpot: PositiveFloat | None = None
    e2el: PositiveFloat | None = None

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    def __str__(self) -> str:
        return " and ".join(f"{name.upper()} ≤ {limit:,g} ms" for name, limit in self.limits.items())


class Serving(Strict):
    kind: Literal["serve"] = "serve"
    name: str = ""
    input_len: PositiveInt
    output_len: PositiveInt  # Stop tokens are ignored.
    num_prompts: PositiveInt = 32  # At each rate and repeat.
    request_rates: Annotated[tuple[Rate, ...], pydantic.BeforeValidator(one_or_many), pydantic.Field(min_length=1)] = (
        math.inf,
    )
    burstiness: PositiveFloat = 1.0  # The gamma shape of the gaps: 1 is Poisson, and less is burstier.
    max_concurrency: PositiveInt | None = None  # The client holds the others back; their clocks start when they go.
    goodput: LatencyTarget = LatencyTarget()
    prompts: str = "text"  # One of `BUILT_IN_PROMPTS`, or a file.
    repeats: PositiveInt = 3
    seed: Seed = 0

    @pydantic.field_validator("request_rates")
    @classmethod
    def _ascending(cls, rates: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(rates)))

    def without_target(self) -> Self:
        return self.model_copy(update={"goodput": LatencyTarget()})

    def arrivals(self, rate: float, repeat: int = 0) -> np.ndarray:
        """Each request's time in seconds, from the first one's. The mean gap is exactly `1 / rate`."""
        if rate == math.inf or self.num_prompts == 1:
            return np.zeros(self.num_prompts)
        gaps = np.random.default_rng([self.seed, repeat]).gamma(self.burstiness, size=self.num_prompts - 1)
        gaps = np.maximum(gaps, 1e-300)  # A very small shape draws zeros.
        return np.concatenate([[0.0], np.cumsum(gaps / gaps.mean() / rate)])


class Finetuning(Strict):
    """Keys that are flags of `finetune` mean the same."""

    kind: Literal["finetune"] = "finetune"
    name: str = ""
    steps: PositiveInt  # Of the whole job, which time and cost are given for.
    batch_size: PositiveInt = 2
    micro_batch_size: PositiveInt | None = None
    max_length: Annotated[int, pydantic.Field(ge=4)] = 1024
    mean_length: Annotated[int, pydantic.Field(ge=4)] | None = None  # A sequence's tokens without padding; None: all.
    lora_targets: Annotated[tuple[str, ...], pydantic.BeforeValidator(one_or_many)] | None = None
    lora_rank: PositiveInt = 8
    expert_rank: PositiveInt | None = None
    lora_alpha: PositiveFloat = 16.0
    lora_dropout: NonNegativeFloat = 0.0
    learning_rate: PositiveFloat | None = None  # None: the default of `tune`.
    schedule: str = "cosine"
    warmup_steps: NonNegativeInt | None = None
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    objective: str = "sft"
    tune: str = "lora"
    block_layers: PositiveInt = 1
    block_steps: PositiveInt = 20
    data: str | None = None  # None trains every token of built-in text.
    packing: bool = True  # Of `data`.
    measured_steps: PositiveInt = 5  # `bench` times these, after one that warms up.
    seed: Seed = 0

    @pydantic.model_validator(mode="after")
    def _is_a_recipe(self) -> Self:
        if self.sequence_tokens > self.max_length:
            raise ValueError(f"mean_length is {self.mean_length}, but must be at most max_length, {self.max_length}")
        try:
            self.recipe()
        except UserError as error:
            raise ValueError(str(error).replace("--", "")) from error
        return self

    @pydantic.field_serializer("learning_rate", when_used="json")
    def _rate_in_force(self, _: float | None) -> float:
        return self.recipe().learning_rate

    @property
    def sequence_tokens(self) -> int:
        return self.mean_length or self.max_length

    @property
    def step_tokens(self) -> int:
        """Without padding."""
        return self.batch_size * self.sequence_tokens

    def recipe(self) -> "Recipe":
        from ..train.settings import LoraSettings, Recipe

        def given(settings: Any) -> dict[str, Any]:
            return self.model_dump(include={field.name for field in dataclasses.fields(settings)})

        return Recipe(lora=LoraSettings(**given(LoraSettings)), **given(Recipe))


Workload = Serving | Finetuning


class Load(Strict):
    """Requests that go on arriving, and the latencies that nine in ten must keep. A workload gives what is left out."""

    request_rate: PositiveFloat | None = None
    input_len: PositiveInt | None = None
    output_len: PositiveInt | None = None
    ttft_ms: PositiveFloat | None = None
    tpot_ms: PositiveFloat | None = None

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def on(self, workload: Serving) -> Serving:
        given = self.given
        changes = {name: given[name] for name in ("input_len", "output_len") if name in given}
        if limits := {name: given[f"{name}_ms"] for name in ("ttft", "tpot") if f"{name}_ms" in given}:
            changes["goodput"] = workload.goodput.model_copy(update=limits)
        if self.request_rate:
            changes |= {"request_rates": (self.request_rate,), "max_concurrency": None}
        return workload.model_copy(update=changes | {"name": "load"}) if changes else workload

    def alone(self) -> Serving:
        """With the lengths of `chat`, unless it has its own, and with no target but its own."""
        chat = read_workload("chat")
        assert isinstance(chat, Serving)
        return self.on(chat.without_target() if self.ttft_ms or self.tpot_ms else chat)


def read_workload(name: str, beside: Path | None = None) -> Workload:
    """`name` is a provided workload or a YAML file. Its own name is the file's, unless it sets one."""
    path = find_document("workloads", name, beside)
    values = read_yaml(path)
    return workload_from(values | {"name": values.get("name") or path.stem}, path, path.parent)


def workload_from(values: dict[str, Any], where: object, beside: Path) -> Workload:
    """Files that `values` name are looked for from the folder `beside`."""
    kind = values.get("kind") or ("finetune" if "steps" in values else "serve")
    if kind not in ("serve", "finetune"):
        raise UserError(f"In {where}, kind is {kind!r}; use serve or finetune")
    for key in ("prompts", "data"):
        if isinstance(file := values.get(key), str) and file not in BUILT_IN_PROMPTS and not is_url(file):
            values = values | {key: str(beside / expanded(file))}
    return validate(Serving, values, where) if kind == "serve" else validate(Finetuning, values, where)
