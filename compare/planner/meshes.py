"""Which mesh a workload is fastest on. Meshes are many, so each gets a few steps costed instead of a simulation."""

import contextlib
import math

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
from .serving_step import ServingStep
from .settings import Settings
from .training_step import training_costs


def candidates(
    architecture: Architecture, platform: Platform, workload: Workload, settings: Settings
) -> list[MeshShape]:
    """The mesh that is asked for, or all that can work, in the order that the real commands prefer them."""
    if settings.model.mesh is not None:
        check_mesh(mesh := MeshShape.parse(settings.model.mesh), architecture, platform.devices)
        return [mesh]
    training = isinstance(workload, Finetuning)
    sequences = workload.batch_size if training else settings.engine.max_num_seqs
    return workable_meshes(architecture, platform.devices, sequences=sequences, training=training)


def fitting(
    architecture: Architecture, platform: Platform, workload: Workload, settings: Settings, meshes: list[MeshShape]
) -> list[Deployment]:
    """If there are none, raises the first mesh's error."""
    found = []
    for mesh in meshes:
        with contextlib.suppress(UserError):
            found.append(deploy(architecture, platform, workload, settings, mesh))
    return found or [deploy(architecture, platform, workload, settings, meshes[0])]


def ranked(
    deployments: list[Deployment], platform: Platform, workload: Workload, efficiency: Efficiency
) -> list[tuple[Deployment, float]]:
    """Fastest first, each with its speed as a share of the first one's."""
    if len(deployments) == 1:
        return [(deployments[0], 1.0)]
    times = []
    for deployment in deployments:
        roofline = Roofline(platform, deployment.dtype, efficiency)
        if isinstance(workload, Finetuning):
            times.append(seconds(training_costs(deployment, roofline, GRANITE_LIKE, workload)))
        else:
            steps = (ServingStep(one, roofline, GRANITE_LIKE, replay=False) for one in usable(deployment, workload))
            times.append(min(_serving_seconds(step, workload) for step in steps))
    order = sorted(range(len(times)), key=times.__getitem__)
    return [(deployments[index], times[order[0]] / times[index]) for index in order]


def usable(deployment: Deployment, workload: Serving) -> list[Deployment]:
    """The splits that hold a request, up to the first that holds all that can run at once."""
    length, splits = workload.input_len + workload.output_len, []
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


def _serving_seconds(step: ServingStep, workload: Serving) -> float:
    """The geometric mean of the time for the whole workload as a burst, and that for one request alone."""
    limits, ranks, prompt = step.limits, step.deployment.layout.shape.ranks, workload.input_len

    def batch_seconds(batch: int, busy: int) -> float:
        idle, middle = [[]] * (ranks - busy), prompt + workload.output_len // 2
        chunk = min(prompt, limits.max_step_tokens)
        together, start = min(limits.max_step_tokens // chunk, batch), (prompt - chunk) // 2
        prefill = seconds(step.costs([[(start, start + chunk)] * together] * busy + idle))
        decode = seconds(step.costs([[(middle, middle + 1)] * batch] * busy + idle))
        return prefill * prompt * batch / (chunk * together) + decode * (workload.output_len - 1)

    batch = min(_most_running(step.deployment, workload), max(limits.kv_tokens // (prompt + workload.output_len), 1))
    busy = min(ranks, workload.max_concurrency or ranks, workload.num_prompts)
    burst = batch_seconds(batch, busy) * max(workload.num_prompts / (batch * busy), 1)
    return math.sqrt(burst * batch_seconds(1, 1))
