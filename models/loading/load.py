"""Makes a deployment real on this machine: `plan_here`, and then `load`."""

import dataclasses
import logging
import os

import jax
import numpy as np

from ...common.errors import UserError
from ...common.progress import Progress, no_progress
from ..architecture import Architecture
from ..deployment import Deployment
from ..machine import allocators
from ..machine.backends import load_host_functions
from ..machine.device import configure_jax
from ..machine.findings import Findings
from ..machine.hardware import Hardware, is_open, survey
from ..machine.machine import Machine
from ..model import Model, describe
from ..network.ngrams import ngrams_in
from ..parallel import processes
from ..parallel.mesh import MeshShape
from ..parallel.spreading import memories_on
from ..trials import first_run
from ..weights.random import RandomWeights
from ..weights.source import ModelSource
from .plan import best_kernels, plan
from .reading import load_weights, with_raw_experts
from .task import Task

_log = logging.getLogger(__name__)


def plan_here(architecture: Architecture, task: Task) -> Deployment:
    """On an accelerator, the kernels are tried and the allocators sized before it is opened, which this does not do."""
    configure_jax()
    hardware = survey()
    processes.keep_in_step(hardware.platform)
    machine = Machine.of(hardware)
    deployment = plan(architecture, machine, task)
    processes.require_same(
        {"the mesh": str(deployment.mesh), "a placement with checksum": hash(deployment.layout.placement or ())},
        "give them all the same flags and files",
    )
    while hardware.platform in first_run.PLATFORMS and (found := _try_kernels(deployment, task, machine, hardware)):
        machine = dataclasses.replace(machine, findings=machine.findings.joined(found).shared())
        deployment = deployment.revise(machine=machine)
    if not is_open():
        devices = min(hardware.devices, deployment.mesh.devices)
        wanted = allocators.settings(
            hardware.platform, deployment.budget.device, hardware.total, deployment.plan, devices
        )
        os.environ.update({name: value for name, value in wanted.items() if name not in os.environ})
    return deployment


def describe_here(deployment: Deployment) -> Model:
    """Opens the devices."""
    devices = jax.devices() if processes.count() > 1 else jax.local_devices()
    return describe(deployment, memories_on(deployment.mesh, devices))


def load(deployment: Deployment, source: ModelSource, random: bool = False, progress: Progress = no_progress) -> Model:
    """With the source's weights, or `random` ones. A damaged checkpoint is refused before it is read.

    The model's own `deployment` is a revised one if the weights show what the config did not.
    """
    backend = deployment.backend
    allocators.check_pinned_limit(backend.platform, deployment.plan.pinned_bytes)
    in_memory = deployment.plan.paged and not deployment.plan.on_disk
    if in_memory and backend.miss_copy == "host" and deployment.mesh.devices > 1:
        raise UserError(f"Paging here works on one device only ({backend.reason}); use --mesh={MeshShape()}")
    if deployment.calls_host and backend.platform == "cpu":  # Its steps then call the host through that library.
        processes.require_same({"a C++ compiler:": not load_host_functions()}, "install one on every host")
    if source.is_tuned_in_float32 and deployment.dtype != np.float32:
        _log.warning(
            "%s was tuned in float32, and rounding it to %s loses its small updates; add --dtype=float32 to keep them",
            source.name,
            deployment.dtype,
        )
    weights = RandomWeights(source.architecture, deployment.dtype) if random else source.open_checkpoint()
    if weights.architecture != source.architecture:
        deployment = deployment.revise(architecture=weights.architecture)
    model, raw = load_weights(describe_here(deployment), weights, progress)
    if processes.count() > 1:
        tables = [ngrams.sample_checksum(model.architecture.vocabulary) for ngrams in ngrams_in(model.decoder)]
        processes.require_same({"n-grams with the checksums": tables}, "give them all the same model")
    if not (count := max(processes.gather(max(map(len, raw.values()))))):  # Every device runs the same program.
        return model
    try:
        revised = deployment.revise(raw_experts=count)
    except UserError:
        revised = deployment.revise(may_pack=False)
    if not (
        revised.plan.demand.raw_experts
        and (revised.plan.paged, revised.plan.on_disk) == (model.plan.paged, model.plan.on_disk)
    ):
        _log.info("%d experts do not pack, which changes the memory plan; loading again", count)
        del model, raw
        allocators.check_pinned_limit(backend.platform, revised.plan.pinned_bytes)
        model, raw = load_weights(describe_here(revised), weights, progress)
    return with_raw_experts(model, raw, revised) if revised.plan.demand.raw_experts else model


def _try_kernels(deployment: Deployment, task: Task, machine: Machine, hardware: Hardware) -> Findings | None:
    """None if no process had a kernel left to try."""
    options, use = task.options, first_run.Use.of(deployment, task.work(deployment.architecture))
    best = best_kernels(deployment.layout, machine, options)
    found = first_run.try_kernels(use, hardware, machine.findings, options.model, best, options.kernel_choice.ops)
    return found if any(processes.gather(found != Findings())) else None
