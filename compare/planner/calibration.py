"""Fits a platform's efficiencies to results that were measured on it, or published for it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ...common.errors import UserError
from ...configs import config_names
from ...models.architecture import Architecture
from ...models.deployment import Deployment
from ...models.weights.source import ModelSource, open_model
from ...models.weights.weight_formats import encoding_names
from ..platforms import Platform, read_platform
from ..results import Point, Result, model_shape
from ..workloads import Finetuning, Serving
from .deployment import check_request
from .engines import OURS, PROGRAMS, Program, program_of
from .figures import Server, train
from .meshes import candidates, fitting, ranked, usable
from .prediction import Calibration, FittedRow
from .roofline import DEFAULT_EFFICIENCY, Column, Efficiency, Roofline
from .routing import GRANITE_LIKE
from .serving_step import Batch, ServingStep
from .settings import Settings
from .training_step import training_costs

FIGURES = ("output_throughput", "median_ttft_ms", "median_tpot_ms")

# Both are of natural logarithms. An efficiency that the results say little about stays near its default.
_NOISE, _PRIOR = 0.1, 0.7
_NUDGE = 0.1
_ROUNDS = 8
_MOST_CACHED_SHARE = 0.1
_SHARES_OF_A_PEAK = ("products", "experts", "attention", "bandwidth", "elementwise", "host_link", "interconnect")
_NAMES = [*(field.name for field in dataclasses.fields(Efficiency) if field.default is dataclasses.MISSING), "training"]
_OF_OTHER_ENGINES = (
    "kv_reading",
    "score_flops",
    "request_seconds",
    "tokenising_seconds",
    "sequence_seconds",
    "eager_seconds",
)


@dataclasses.dataclass(frozen=True)
class _Measured:
    result: Result
    platform: Platform
    deployment: Deployment
    settings: Settings
    observed: dict[tuple[float | None, str], float]  # By rate and figure.

    @property
    def tokens(self) -> int:
        """What simulating it takes time for."""
        workload = self.result.workload
        return workload.num_prompts * workload.output_len if isinstance(workload, Serving) else 0

    def predicted(self, efficiency: Efficiency) -> list[float]:
        roofline, workload = Roofline(self.platform, self.deployment.dtype, efficiency), self.result.workload
        if isinstance(workload, Finetuning):
            costs = training_costs(self.deployment, roofline, GRANITE_LIKE, workload)
            return [train(self.deployment, roofline, costs, workload).tokens_per_s]
        top = workload.request_rates[-1]  # A study's figure with no rate is its peak.
        at = functools.cache(Server(self.deployment, roofline, GRANITE_LIKE, workload, self.settings).at)
        return [getattr(at(rate or top).point, figure) for rate, figure in self.observed]


def calibrate(
    results: Iterable[Result],
    platform: Platform,
    sources: Mapping[str, ModelSource] | None = None,
    program: Program = PROGRAMS[OURS],
) -> Calibration:
    """Uses the results of the platform's device, in whatever number. `sources` are models already open, by name."""
    start, cases, left_out = Calibration.of(program, platform), [], []
    default, names = start.efficiency, [*_NAMES, *_OF_OTHER_ENGINES * bool(start.fit)]
    for result in results:
        try:
            cases.append(_case(result, platform, sources or {}, program))
        except UserError as error:
            left_out.append(f"{label(result)}: {error}")
    if not cases:
        return dataclasses.replace(start, left_out=tuple(left_out))

    def efficiency(logs: np.ndarray) -> Efficiency:
        return dataclasses.replace(
            default, **{name: getattr(default, name) * x for name, x in zip(names, np.exp(logs).tolist(), strict=True)}
        )

    def errors(case: _Measured, logs: np.ndarray) -> np.ndarray:
        return np.log(np.divide(case.predicted(efficiency(logs)), list(case.observed.values()))) / _NOISE

    # A CPU's peaks are only estimates. An accelerator's cannot be passed.
    bounded = _SHARES_OF_A_PEAK if platform.kind != "cpu" else ()
    most = np.array([-np.log(getattr(default, name)) if name in bounded else 6 for name in names])
    fitted = efficiency(_fit(cases, names, errors, most))
    rows = [
        FittedRow(label(case.result), _figure_name(*key), observed, predicted)
        for case in cases
        for (key, observed), predicted in zip(case.observed.items(), case.predicted(fitted), strict=True)
    ]
    return Calibration(fitted, tuple(rows), tuple(case.result for case in cases), tuple(left_out), start.fit)


def _fit(
    cases: list[_Measured], names: list[str], errors: Callable[[_Measured, np.ndarray], np.ndarray], most: np.ndarray
) -> np.ndarray:
    """Least squares that gives way to outliers, as a queue near saturation multiplies a small error."""
    from scipy.optimize import least_squares

    size, last = len(names), {}
    cheap = sum(case.tokens for case in cases) < 10_000

    def residuals(logs: np.ndarray) -> np.ndarray:
        if (key := logs.tobytes()) not in last:
            last[key] = [errors(case, logs) for case in cases]
        return np.concatenate([*last[key], logs / _PRIOR])

    slopes: list[tuple[np.ndarray, np.ndarray]] = []

    def jacobian(logs: np.ndarray) -> np.ndarray:
        """By differences. Where simulations are long, only the first is, and Broyden's rule updates it."""
        here = residuals(logs)
        if slopes and not cheap:
            before, matrix = slopes[-1]
            move = logs - before
            matrix = matrix + np.outer(here - residuals(before) - matrix @ move, move) / (move @ move)
        else:
            blocks = []
            for case, now in zip(cases, last[logs.tobytes()], strict=True):
                nudges = zip(names, _NUDGE * np.eye(size), strict=True)
                columns = [
                    now - errors(case, logs - nudge) if _matters(name, case) else 0 * now for name, nudge in nudges
                ]
                blocks.append(np.transpose(columns) / _NUDGE)
            matrix = np.concatenate([*blocks, np.eye(size) / _PRIOR])
        slopes.append((logs.copy(), matrix))
        return matrix.copy()

    options: dict[str, Any] = {"jac": jacobian, "max_nfev": 2 * _ROUNDS if cheap else _ROUNDS}
    return least_squares(residuals, np.zeros(size), bounds=(-6, most), loss="soft_l1", ftol=1e-3, **options).x


def _matters(name: str, case: _Measured) -> bool:
    plan = case.deployment.plan
    return {
        "experts": plan.demand.count > 0,
        "host_link": plan.paged,
        "interconnect": case.deployment.layout.shape.devices > 1,
        "unpacking": plan.demand.unpacked_bytes is not None or bool(case.deployment.architecture.encodings),
        "training": case.result.training is not None,
        "step_seconds": case.result.training is None,
    }.get(name, True)


def label(result: Result) -> str:
    engine = "" if result.engine == "pagedmoe" else f" with {result.engine}"
    share = result.settings.get("resident_experts")
    paged = f", {share:.0%} of its experts resident," if isinstance(share, float) and share < 1 else ""
    workload = result.workload.name or result.workload.kind
    return f"{result.kind} {workload} of {result.model}{paged} on {result.platform}{engine}"


def _figure_name(rate: float | None, figure: str) -> str:
    return figure if rate is None else f"{figure} at {rate:g}/s"


def _case(result: Result, platform: Platform, sources: Mapping[str, ModelSource], program: Program) -> _Measured:
    """Raises the reason if the result must not be used."""
    if result.kind not in ("measured", "published"):
        raise UserError("only measured and published results calibrate")
    if not program.is_ours and program_of(result, platform) != program:
        raise UserError(f"it is not of {program.title}")
    platform, workload = _platform_of(result, platform), result.workload
    values = result.settings if result.engine == "pagedmoe" else {}
    try:
        settings = Settings.of_flags({**result.conditions.flags, **values}, mesh=result.mesh, engine=program.name)
        settings = dataclasses.replace(settings, steady=False).on(platform)
        architecture = _architecture(result, sources)
        check_request(architecture, workload, settings)
        meshes = candidates(architecture, platform, workload, settings)
        deployments = fitting(architecture, platform, workload, settings, meshes)
    except (TypeError, AttributeError) as error:
        raise UserError(f"its settings are not those that `bench` writes ({error})") from error
    deployment = ranked(deployments, platform, workload, settings, program.efficiency(platform.kind))[0][0]
    if isinstance(workload, Finetuning):
        assert result.training is not None
        tokens = result.training.tokens_per_s * (result.training.step_time_s or 0)
        if workload.data and tokens:  # The sequences were as full as the data made them.
            length = min(max(round(tokens / workload.batch_size), 4), workload.max_length)
            result = result.model_copy(update={"workload": workload.model_copy(update={"mean_length": length})})
        assert result.training is not None
        return _Measured(result, platform, deployment, settings, {(None, "tokens_per_s"): result.training.tokens_per_s})
    _refuse_warm(result, workload, usable(deployment, workload, settings)[-1], platform)
    points = [point for point in result.points if not point.failed and _has_the_workloads_lengths(point, workload)]
    if len(points) > 2 and result.kind == "measured":  # Those between the ends say little more.
        points = [points[0], points[-1]]
    # Another engine's TTFT is set by its own scheduler, buckets and prefix cache, and says little of the hardware.
    figures = [name for name in FIGURES if result.engine == OURS or "ttft" not in name]
    observed = {
        (point.request_rate, name): value for point in points for name in figures if (value := getattr(point, name))
    }
    if not observed:
        raise UserError("at no rate did every request succeed with the workload's lengths")
    return _Measured(result, platform, deployment, settings, observed)


def _architecture(result: Result, sources: Mapping[str, ModelSource]) -> Architecture:
    """A result from another machine may name a folder that is not here, so a model of its shape is looked for first."""
    stored = None if result.settings.get("weight_dtype") else result.resolved.get("weight_formats")
    known = {name: one for name, one in sources.items() if encoding_names(one.architecture) == stored}
    alike = (one for one in known.values() if model_shape(one.architecture) == result.resolved.get("model_shape"))
    architecture = (known.get(result.model) or next(alike, None) or open_model(result.model)).architecture
    if encoding_names(architecture) != stored:
        raise UserError(f"its weights were stored in other formats than those of {result.model} here")
    return architecture


def _platform_of(result: Result, platform: Platform) -> Platform:
    """The machine that the result is from, if that has the platform's device."""
    if platform.kind == "cpu" and result.platform == "cpu" == platform.name:
        if result.device not in (None, platform.description):
            raise UserError(f"it is from another CPU, {result.device}")
    elif result.platform != platform.name:
        other = read_platform(result.platform) if result.platform in config_names("platforms") else None
        if other is None or other.device != platform.device:
            raise UserError(f"its device is not that of {platform.name}")
        return other
    return platform


def _has_the_workloads_lengths(point: Point, workload: Serving) -> bool:
    totals = (point.total_input_tokens, workload.input_len), (point.total_output_tokens, workload.output_len)
    count = point.completed
    return not count or all(total is None or abs(total / count - length) <= 0.1 * length for total, length in totals)


def _refuse_warm(result: Result, workload: Serving, deployment: Deployment, platform: Platform) -> None:
    """The model is of prompts that are computed whole."""
    if any(
        (point.cached_tokens or 0) > _MOST_CACHED_SHARE * (point.total_input_tokens or 0) for point in result.points
    ):
        raise UserError("its prompts came in part from the prefix cache")
    roofline = Roofline(platform, deployment.dtype, DEFAULT_EFFICIENCY[platform.kind])
    step = ServingStep(deployment, roofline, GRANITE_LIKE, replay=False)
    chunk, prompt = step.limits.max_step_tokens, workload.input_len
    spans = [(start, min(start + chunk, prompt)) for start in range(0, prompt, chunk)]
    least = 1000 * sum(step.costs(Batch.alike(chunks=(span,)))[:, Column.FLOPS].sum() for span in spans) / roofline.peak
    fastest = min((point.median_ttft_ms for point in result.points if point.median_ttft_ms), default=least)
    if fastest < least and platform.kind != "cpu":
        raise UserError(
            f"its TTFT of {fastest:,.0f} ms is below the {least:,.0f} ms that peak arithmetic allows, so its prompts "
            "were likely cached"
        )
