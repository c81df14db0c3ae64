"""Which mesh a workload is fastest on. Meshes are many, so each gets a few steps costed instead of a simulation."""

import contextlib
import math
import sys

from ...common.errors import UserError
from ...models.architecture import Architecture
from ...models.deployment import Deployment
from ...models.parallel.mesh import MeshShape, check_mesh, workable_meshes
from ...serve.memory.splits import all_splits
from ..platforms import Platform
from ..workloads import Finetuning, Serving, Workload
from .deployment import deploy
from .roofline import Efficiency, Roofline, seconds
from .routing import GRANITE_LIKE
from .serving_step import Batch, ServingStep
from .settings import Settings
from .steady import Steady, at_once, estimated_rate
from .training_step import training_costs

_MOST_LANES, _TUNED_MESHES, _LEAST_GAIN = 1024, 4, 1.05


def candidates(
    architecture: Architecture, platform: Platform, workload: Workload, settings: Settings
) -> list[MeshShape]:
    """The mesh that is asked for, or all that can work, in the order that the real commands prefer them."""
    if settings.model.mesh is not None:
        check_mesh(mesh := MeshShape.parse(settings.model.mesh), architecture, platform.devices)
        return [mesh]
    training = isinstance(workload, Finetuning)
    sequences = workload.batch_size if training else settings.engine.max_num_seqs
    meshes = workable_meshes(architecture, platform.devices, sequences=sequences, training=training)
    own = [mesh for mesh in meshes if math.prod(getattr(mesh, axis) for axis in settings.program.axes) == mesh.devices]
    return own or meshes


def fitting(
    architecture: Architecture, platform: Platform, workload: Workload, settings: Settings, meshes: list[MeshShape]
) -> list[Deployment]:
    """If there are none, raises the first mesh's error."""
    found = []
    for mesh in meshes:
        with contextlib.suppress(UserError):
            found.append(deploy(architecture, platform, workload, settings, mesh))
    return found or [deploy(architecture, platform, workload, settings, meshes[0])]


def before_tuning(architecture: Architecture, platform: Platform, workload: Serving, settings: Settings) -> Settings:
    """Where another engine's default places in a step do not fit, it starts from as few as ours does."""
    if not settings.program.is_ours and "max_num_seqs" not in settings.given:
        try:
            fitting(architecture, platform, workload, settings, candidates(architecture, platform, workload, settings))
        except UserError:
            return settings.changed(max_num_seqs=Settings().engine.max_num_seqs)
    return settings


def tuned(
    architecture: Architecture,
    deployments: list[Deployment],
    platform: Platform,
    workload: Serving,
    settings: Settings,
    efficiency: Efficiency,
) -> tuple[Settings, list[Deployment]]:
    """With more places in a step, for as long as they carry more within the target. Those cost memory and padding."""

    def costs(settings: Settings, deployments: list[Deployment]) -> list[tuple[bool, float]]:
        return [_cost(one, platform, workload, settings, efficiency) for one in deployments]

    def best_step(settings: Settings, deployments: list[Deployment], found: list[tuple[bool, float]]) -> ServingStep:
        steps = _steps(deployments[found.index(min(found))], platform, workload, settings, efficiency)
        return min(steps, key=lambda step: _serving_cost(step, workload, settings))

    found = costs(settings, deployments)
    while not min(found)[0] and "max_num_seqs" not in settings.given and settings.engine.max_num_seqs < _MOST_LANES:
        wider = settings.changed(max_num_seqs=2 * settings.engine.max_num_seqs)
        best = sorted(zip(found, deployments, strict=True), key=lambda pair: pair[0])[:_TUNED_MESHES]
        try:
            tried = fitting(architecture, platform, workload, wider, [one.mesh for _, one in best])
        except UserError:
            break
        if min(its := costs(wider, tried)) > (False, min(found)[1] / _LEAST_GAIN) and not (
            settings.lasts(workload)
            and _gains(best_step(settings, deployments, found), best_step(wider, tried, its), workload)
        ):
            break
        settings, deployments, found = wider, tried, its
    return settings, deployments


def _gains(now: ServingStep, wider: ServingStep, workload: Serving) -> bool:
    """A second opinion, by simulation, where only the places hold the rate down. The estimate misses their queue."""
    is_full = at_once(now, workload) == now.ranks * now.limits.max_num_seqs < at_once(wider, workload)
    if not is_full or estimated_rate(now, workload) < estimated_rate(now, workload.without_target()):
        return False
    carried = (Steady(step, workload).within_target for step in (now, wider))
    before, after = ((one and one.point.request_throughput) or 0 for one in carried)
    return after > _LEAST_GAIN * before


def ranked(
    deployments: list[Deployment], platform: Platform, workload: Workload, settings: Settings, efficiency: Efficiency
) -> list[tuple[Deployment, float]]:
    """Fastest first, each with its speed as a share of the first one's."""
    if len(deployments) == 1:
        return [(deployments[0], 1.0)]
    costs = [_cost(deployment, platform, workload, settings, efficiency) for deployment in deployments]
    order = sorted(range(len(costs)), key=costs.__getitem__)
    return [(deployments[index], min(costs[order[0]][1] / costs[index][1], 1.0)) for index in order]


def _cost(
    deployment: Deployment, platform: Platform, workload: Workload, settings: Settings, efficiency: Efficiency
) -> tuple[bool, float]:
    """Whether it misses the latency target, and its time."""
    if isinstance(workload, Finetuning):
        roofline = Roofline(platform, deployment.dtype, efficiency)
        return False, seconds(training_costs(deployment, roofline, GRANITE_LIKE, workload))
    steps = _steps(deployment, platform, workload, settings, efficiency)
    return min(_serving_cost(step, workload, settings) for step in steps)


def _steps(
    deployment: Deployment, platform: Platform, workload: Serving, settings: Settings, efficiency: Efficiency
) -> list[ServingStep]:
    """At each usable split."""
    roofline, splits = Roofline(platform, deployment.dtype, efficiency), usable(deployment, workload, settings)
    return [settings.program.step(split, roofline, GRANITE_LIKE, replay=False) for split in splits]


def _serving_cost(step: ServingStep, workload: Serving, settings: Settings) -> tuple[bool, float]:
    if not settings.lasts(workload):
        return False, _burst_seconds(step, workload)
    if rate := estimated_rate(step, workload):
        return False, 1 / rate
    return True, 1 / estimated_rate(step, workload.without_target())


def usable(deployment: Deployment, workload: Serving, settings: Settings) -> list[Deployment]:
    """The splits that hold a request, up to the first that holds all that can run at once."""
    length, splits = workload.input_len + workload.output_len, []
    if settings.steady:
        workload = workload.model_copy(update={"num_prompts": sys.maxsize})
    for split in all_splits(deployment):
        assert split.limits is not None
        if split.limits.kv_tokens >= length:
            splits.append(split)
        if split.limits.kv_tokens >= length * _most_running(split, workload):
            break
    return splits


def _most_running(deployment: Deployment, workload: Serving) -> int:
    """On one rank."""
    assert deployment.limits is not None
    at_once = min(workload.max_concurrency or workload.num_prompts, workload.num_prompts)
    return min(-(-at_once // deployment.layout.shape.ranks), deployment.limits.max_num_seqs)


def _burst_seconds(step: ServingStep, workload: Serving) -> float:
    """The geometric mean of the time for the whole workload as a burst, and that for one request alone."""
    limits, ranks, prompt = step.limits, step.deployment.layout.shape.ranks, workload.input_len

    def batch_seconds(batch: int, busy: int) -> float:
        middle, chunk = prompt + workload.output_len // 2, min(prompt, limits.max_step_tokens)
        together, start = min(limits.max_step_tokens // chunk, batch), (prompt - chunk) // 2
        prefill = step.seconds(Batch.alike(chunks=((start, start + chunk),) * together, ranks=busy))
        decode = step.seconds(Batch.alike(batch, middle + 1, ranks=busy))
        return prefill * prompt * batch / (chunk * together) + decode * (workload.output_len - 1)

    batch = min(_most_running(step.deployment, workload), max(limits.kv_tokens // (prompt + workload.output_len), 1))
    busy = min(ranks, workload.max_concurrency or ranks, workload.num_prompts)
    burst = batch_seconds(batch, busy) * max(workload.num_prompts / (batch * busy), 1)
    return math.sqrt(burst * batch_seconds(1, 1))
