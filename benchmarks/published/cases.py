"""A published run as the planner predicts it: in full, or quickly for efficiencies near those of a full prediction."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from pagedmoe.common.errors import UserError
from pagedmoe.compare.planner import Settings
from pagedmoe.compare.planner.deployment import deploy
from pagedmoe.compare.planner.engines import PROGRAMS
from pagedmoe.compare.planner.roofline import Efficiency, Roofline, seconds
from pagedmoe.compare.planner.routing import GRANITE_LIKE
from pagedmoe.compare.planner.serving_step import Batch, ServingStep
from pagedmoe.compare.planner.simulation import Requests, Run, simulate
from pagedmoe.compare.planner.training_step import training_costs
from pagedmoe.compare.platforms import Platform, read_platform
from pagedmoe.compare.workloads import Finetuning, Serving
from pagedmoe.models.deployment import Deployment
from pagedmoe.models.parallel.mesh import MeshShape

from .models import architecture_of
from .runs import ServingRun, TrainingRun

type Quick = Callable[[Efficiency], list[float]]

_LEAST_WEIGHT = 0.02  # Of a figure, for a kind of step to be costed again.
_MOST_TRAINING_DEVICES = 64  # More only repeat these, along `data`.


@functools.cache
def _deployed(run: ServingRun) -> tuple[Platform, Deployment]:
    platform = read_platform(run.platform, {"devices": run.devices})
    settings = Settings.of_flags(dict(run.flags), engine=run.engine).on(platform)
    workload, mesh = Serving(input_len=run.input_len, output_len=run.output_len), MeshShape.parse(run.mesh)
    return platform, deploy(architecture_of(run.model, run.precision), platform, workload, settings, mesh)


@functools.lru_cache(256)
def _step(setup: ServingRun, efficiency: Efficiency) -> ServingStep:
    platform, deployment = _deployed(setup)
    step_type = PROGRAMS["vllm" if setup.mixed else setup.engine].step
    step = step_type(deployment, Roofline(platform, deployment.dtype, efficiency), GRANITE_LIKE)
    step.runs_ahead = setup.runs_ahead
    return step


def _setup(run: ServingRun) -> ServingRun:
    """What runs on one server share."""
    return run._replace(
        input_len=8192, output_len=1024, concurrency=0, rounds=0, shortest=0, measured=(), polls_every=0
    )


def _simulated(run: ServingRun, efficiency: Efficiency) -> Run:
    count, draw = run.rounds * run.concurrency, np.random.default_rng(0).integers
    lengths = (draw(int(run.shortest * most), most + 1, count).tolist() for most in (run.input_len, run.output_len))
    return simulate(_step(_setup(run), efficiency), Requests([0.0] * count, *lengths, run.concurrency))


def _time(simulated: Run, figure: str) -> tuple[float, np.ndarray]:
    """A latency or the inverse of a throughput, and how often each launch's step counts in it."""
    (sent, first, last), answers = simulated.moments, np.array([job.most - job.prompt for job in simulated.jobs])
    steps, lasting, ends = np.array([launch[1:4] for launch in simulated.launches]).T

    def between(starts: np.ndarray, stops: np.ndarray, shares: np.ndarray) -> tuple[float, np.ndarray]:
        edges = np.zeros(len(ends) + 1)
        for moments, sign in ((starts, 1), (stops, -1)):
            np.add.at(edges, np.searchsorted(ends - lasting / 2, moments), sign * shares)
        return float(shares @ (stops - starts)), np.cumsum(edges)[:-1] * steps

    def middle(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
        chosen = counts * (values == np.quantile(values, 0.5, weights=counts, method="inverted_cdf"))
        return chosen / chosen.sum()

    evenly = np.full(len(sent), 1 / len(sent))
    match figure:
        case "mean_ttft_ms":
            return between(sent, first, evenly)
        case "median_ttft_ms":
            return between(sent, first, middle(first - sent, evenly))
        case "mean_tpot_ms":
            return between(first, last, evenly / (answers - 1))
        case "median_itl_ms":
            weights = middle(lasting, steps * np.array([launch.batch.decoding for launch in simulated.launches]))
            return float(weights @ lasting), weights
        case "stream_throughput":
            return between(sent, last, evenly / answers.mean())
    return last.max() / answers.sum(), steps / answers.sum()


def _kind(batch: Batch) -> tuple[int, ...]:
    sizes = batch.decoding, batch.length, sum(end - start for start, end in batch.chunks)
    return tuple(round(math.log2(1 + size)) for size in sizes)


def predicted(run: ServingRun | TrainingRun, efficiency: Efficiency) -> Quick:
    """Gives the measured figures in order, and for these `efficiency` exactly as simulated.

    A client with a fixed concurrency makes much the same steps whatever they take. So for other efficiencies, one step
    of each kind is costed again and stands for the rest.
    """
    if isinstance(run, TrainingRun):
        return functools.partial(_trained, run)
    simulated, prompt, sums = _simulated(run, efficiency), run.input_len * (1 + run.shortest) / 2, []
    for figure, _ in run.measured:
        (whole, weights), kinds = _time(simulated, figure), defaultdict[tuple, list[tuple[float, Batch]]](list)
        for launch, weight in zip(simulated.launches, weights.tolist(), strict=True):
            kinds[_kind(launch.batch)].append((weight * launch.seconds, launch.batch))
        parts = [(sum(time for time, _ in kind), max(kind)[1]) for kind in kinds.values()]
        total, largest = sum(time for time, _ in parts), max(parts)[0]
        kept = [(time, batch) for time, batch in parts if time >= min(_LEAST_WEIGHT * total, largest)]
        scale = (whole - efficiency.arriving(prompt) * ("ttft" in figure)) / sum(time for time, _ in kept)
        sums.append([(scale * time / simulated.step.seconds(batch), batch) for time, batch in kept])

    def quick(other: Efficiency) -> list[float]:
        step, figures = _step(_setup(run), other), []
        for (figure, _), terms in zip(run.measured, sums, strict=True):
            time = sum(count * step.seconds(batch) for count, batch in terms)
            time += other.arriving(prompt) * ("ttft" in figure)
            if run.polls_every and "ttft" in figure:  # The figure before it is the TPOT.
                time += run.polls_every / 2 * figures[-1] / 1000
            streams = run.concurrency if figure == "stream_throughput" else 1
            figures.append(1000 * time if figure.endswith("_ms") else streams / time)
        return figures

    return quick


def fits(run: ServingRun) -> bool:
    try:
        return bool(_deployed(_setup(run)))
    except UserError:
        return False


@functools.cache
def _training(run: TrainingRun) -> tuple[Platform, Deployment, Finetuning]:
    """Weights are sharded over `fsdp`. Their memory is not checked, as the runs' optimiser is not ours."""
    devices, architecture = min(run.devices, _MOST_TRAINING_DEVICES), architecture_of(run.model, "bf16")
    platform = dataclasses.replace(read_platform(run.platform, {"devices": devices}), device_memory=2**42)
    workload = Finetuning(
        steps=1,
        batch_size=max(run.batch_size * devices // run.devices, 1),
        max_length=run.length,
        lora_targets=("attention",),
    )
    ranks = min(devices, workload.batch_size)
    workload = workload.model_copy(update={"micro_batch_size": workload.batch_size // ranks})
    settings, mesh = (
        Settings.of_flags({}, engine=run.engine).on(platform),
        MeshShape(fsdp=ranks, tensor=devices // ranks),
    )
    return platform, deploy(architecture, platform, workload, settings, mesh), workload


def _trained(run: TrainingRun, efficiency: Efficiency) -> list[float]:
    platform, deployment, workload = _training(run)
    costs = training_costs(deployment, Roofline(platform, deployment.dtype, efficiency), GRANITE_LIKE, workload)
    return [workload.step_tokens / seconds(costs) * run.devices / platform.devices]
