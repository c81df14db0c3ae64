"""One workload's figures on one machine, whether measured, predicted or published. None is a figure not known."""

import json
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ..common.documents import Strict, validate
from ..common.errors import UserError
from ..common.files import write_whole
from .workloads import Finetuning, LatencyTarget, Rate, Serving

if TYPE_CHECKING:
    from ..models.architecture import Architecture
    from ..serve.memory.limits import EngineOptions

FORMAT, VERSION = "pagedmoe-result", 1

PERCENTILE = "p90"  # A load keeps a latency target if this percentile of each limited latency does.

Kind = Literal["measured", "compiled", "predicted", "published"]
# By the kind of workload, the fields of `Conditions` that apply.
CONDITIONS: dict[str, tuple[str, ...]] = {
    "serve": ("dtype", "kv_dtype", "matmul_precision", "prefix_caching"),
    "finetune": ("dtype", "matmul_precision", "loss_mask"),
}
_TYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_TYPE_NAMES |= {"fp8_e4m3": "fp8"}  # vLLM has both names.


class Figures(Strict):
    """Figures with their uncertainty.

    Attributes:
      intervals: The low and high of a field. Measured, it is the 95% interval of the mean over `repeats`; predicted,
        the range that the cost model gives.
      repeats: Each repeat's own fields, or each timed step's.
    """

    intervals: dict[str, tuple[float, float]] = pydantic.Field(default_factory=dict)
    repeats: tuple[dict[str, float], ...] = ()


class Point(Figures):
    """One rate of a sweep. Names and meanings are those of `vllm bench serve`, up to `errors`."""

    request_rate: Rate | None  # None where a study does not say at which rate it saw a figure.
    duration: NonNegativeFloat | None = None  # Seconds. It, the counts and the totals are sums over the repeats.
    completed: NonNegativeInt | None = None
    failed: NonNegativeInt | None = None
    total_input_tokens: NonNegativeInt | None = None
    total_output_tokens: NonNegativeInt | None = None
    request_throughput: NonNegativeFloat | None = None
    request_goodput: NonNegativeFloat | None = None
    output_throughput: NonNegativeFloat | None = None
    total_token_throughput: NonNegativeFloat | None = None
    max_output_tokens_per_s: NonNegativeFloat | None = None
    max_concurrent_requests: NonNegativeInt | None = None
    mean_ttft_ms: NonNegativeFloat | None = None
    median_ttft_ms: NonNegativeFloat | None = None
    std_ttft_ms: NonNegativeFloat | None = None
    p90_ttft_ms: NonNegativeFloat | None = None
    p99_ttft_ms: NonNegativeFloat | None = None
    mean_tpot_ms: NonNegativeFloat | None = None
    median_tpot_ms: NonNegativeFloat | None = None
    std_tpot_ms: NonNegativeFloat | None = None
    p90_tpot_ms: NonNegativeFloat | None = None
    p99_tpot_ms: NonNegativeFloat | None = None
    mean_itl_ms: NonNegativeFloat | None = None
    median_itl_ms: NonNegativeFloat | None = None
    std_itl_ms: NonNegativeFloat | None = None
    p90_itl_ms: NonNegativeFloat | None = None
    p99_itl_ms: NonNegativeFloat | None = None
    mean_e2el_ms: NonNegativeFloat | None = None
    median_e2el_ms: NonNegativeFloat | None = None
    std_e2el_ms: NonNegativeFloat | None = None
    p90_e2el_ms: NonNegativeFloat | None = None
    p99_e2el_ms: NonNegativeFloat | None = None
    errors: tuple[str, ...] = ()  # Each distinct one.
    cached_tokens: NonNegativeInt | None = None  # Of the input, found in the server's prefix cache.
    expert_miss_rate: NonNegativeFloat | None = None
    expert_bytes_copied: NonNegativeInt | None = None

    def strain(self, target: LatencyTarget) -> float:
        """The worst latency over its limit. A load at which a request failed keeps no target."""
        shares = [(getattr(self, f"{PERCENTILE}_{name}_ms") or 0) / limit for name, limit in target.limits.items()]
        return math.inf if self.failed else max(shares, default=0.0)

    def keeps_up(self, share: float = 0.999) -> bool:
        """Whether it served that share of the rate at which requests came."""
        return (self.request_throughput or 0) > share * (self.request_rate or math.inf)


class Capacity(Strict):
    """What a machine is predicted to carry for as long as requests come."""

    alone: Point  # One request, on a machine that has no other.
    peak: Point
    within_target: Point | None = None  # At the highest rate that keeps the workload's `goodput`, if any does.


class Training(Figures):
    tokens_per_s: PositiveFloat  # Without padding.
    step_time_s: PositiveFloat | None = None
    compile_time_s: NonNegativeFloat | None = None
    hours: PositiveFloat  # For the workload's `steps`, with compiling.
    model_flops_per_s: NonNegativeFloat | None = None
    mfu: NonNegativeFloat | None = None  # `model_flops_per_s` over the peak of the devices in use.
    losses: tuple[float, ...] = ()  # From the first step on.


class Conditions(Strict):
    """With the model and the workload, what two results must share for their ratio to mean something."""

    dtype: str | None = None
    kv_dtype: str | None = None  # Serving.
    matmul_precision: str | None = None  # `default` or `highest`.
    prefix_caching: bool | None = None  # Serving.
    loss_mask: str | None = None  # Fine-tuning: `all` tokens, or the `assistant`'s.

    @pydantic.field_validator("dtype", "kv_dtype", "matmul_precision", "loss_mask")
    @classmethod
    def _one_spelling(cls, text: str | None) -> str | None:
        return _TYPE_NAMES.get(text.strip().lower(), text.strip().lower()) if text else None

    @property
    def flags(self) -> dict[str, str | None]:
        """Ours for these types, to predict a run of any engine."""
        return {"dtype": self.dtype, "kv_dtype": "fp8" if self.kv_dtype == "fp8" else None}

    def unknown(self, kind: str) -> list[str]:
        """Those that matter to this kind of workload and are not stated. Only float32 has a choice of precision."""
        unknown = [name for name in CONDITIONS[kind] if getattr(self, name) is None]
        return [name for name in unknown if name != "matmul_precision" or self.dtype == "float32"]

    @classmethod
    def ours(cls, dtype: str, *, engine: "EngineOptions | None" = None, loss_mask: str | None = None) -> Self:
        """pagedmoe's own. Give `engine` for serving, and `loss_mask` for fine-tuning."""
        return cls(
            dtype=dtype,
            kv_dtype=engine and (engine.kv_dtype or dtype),
            matmul_precision="highest" if dtype == "float32" else "default",
            prefix_caching=engine and engine.prefix_caching,
            loss_mask=loss_mask,
        )


class Sample(Strict):
    """A greedy answer, to show that two machines computed the same thing."""

    prompt_sha256: str
    text: str


class Result(Strict):
    """`docs/reference/benchmarking.md` specifies the file.

    Attributes:
      source: Where a published result was printed.
      platform: The name of the machine's description.
      side: The side of a comparison that it belongs to, where the platform and the settings do not tell.
      device: As the machine names itself, or as its user declares it.
      devices: Those in use.
      settings: By flag name, with sizes in bytes. For another server, what its user declares.
      resolved: What the settings that were left to the engine became.
      text_sha256: Of the text that prompts or examples were taken from.
      peak_memory_bytes: Of the fullest device. On a CPU, it is that of the process.
      notes: What a reader must know beside the figures.
    """

    format: Literal["pagedmoe-result"] = FORMAT
    version: Literal[1] = VERSION
    kind: Kind
    source: str | None = None
    date: str | None = None
    model: str
    platform: str | None = None
    side: str | None = None
    device: str | None = None
    devices: PositiveInt | None = None
    mesh: str | None = None
    engine: str = "pagedmoe"
    backend: str | None = None
    versions: dict[str, str] = pydantic.Field(default_factory=dict)
    conditions: Conditions = Conditions()
    settings: dict[str, Any] = pydantic.Field(default_factory=dict)
    resolved: dict[str, Any] = pydantic.Field(default_factory=dict)
    text_sha256: str | None = None
    workload: Annotated[Serving | Finetuning, pydantic.Field(discriminator="kind")]
    points: tuple[Point, ...] = ()  # Serving.
    capacity: Capacity | None = None  # Predicted serving.
    training: Training | None = None
    peak_memory_bytes: NonNegativeInt | None = None
    samples: tuple[Sample, ...] = ()
    notes: tuple[str, ...] = ()

    def is_overloaded(self, point: Point) -> bool:
        """Whether the queue grows without end. Only a steady rate can: a burst's requests all end."""
        return self.capacity is not None and point.request_rate != math.inf and not point.keeps_up()

    @pydantic.model_validator(mode="after")
    def _has_figures(self) -> Self:
        if isinstance(self.workload, Serving) and not self.points:
            raise ValueError("a serving result needs points")
        if isinstance(self.workload, Finetuning) and not self.training:
            raise ValueError("a fine-tuning result needs training")
        return self

    @pydantic.model_serializer(mode="wrap")
    def _as_released(self, serialise: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A measured result keeps the keys that the first release reads."""
        return {name: value for name, value in serialise(self).items() if name != "capacity" or value}

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def model_shape(architecture: "Architecture") -> str:
    """Tells models apart whatever their folders are called."""
    architecture, moe = architecture.without_drafter(), architecture.moe
    experts = f"{moe.top_k} of {moe.experts} experts of {moe.width}" if moe else "dense"
    return f"{len(architecture.layers)} layers of {architecture.hidden}, {experts}, {architecture.vocabulary} tokens"


def write_result(result: Result, path: Path) -> None:
    write_text(result.to_json(), path)


def check_folder(folder: Path) -> None:
    """Makes it, so that a place that cannot be written is refused before the work and not after."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise UserError(f"Cannot write in the folder {folder}: {cause}; choose another place") from error


def write_text(text: str, path: Path) -> None:
    """A failure leaves the file that was there. A device or a pipe is written to, not replaced."""
    content = text.encode("utf-8", "backslashreplace")
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(content)
        else:
            write_whole(path, content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}; choose another place") from error


def read_result(path: Path) -> Result:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}; give a file that `bench --output` wrote") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); give a file that `bench --output` wrote") from error
    if not isinstance(values, dict) or values.get("format") != FORMAT:
        raise UserError(f"{path} is not a result of pagedmoe; give a file that `bench --output` wrote")
    if (version := values.get("version")) != VERSION:
        raise UserError(f"{path} is a result of version {version!r}, but this reads {VERSION}; upgrade pagedmoe")
    return validate(Result, values, path)
