"""From a model's shapes, a machine and a task to a `Deployment`. It touches no device and reads no weights.

`serve`, `finetune`, `plan` and `check` all get theirs here, so a prediction is of what the real command would do.
"""

import contextlib
import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from ...common.errors import DoesNotFit, UserError
from ...kernels import linear
from ...kernels.backend import Backend
from ...paging.budget import Demand, least_memory, plan_memory
from ...paging.policies.names import load_policy
from ..architecture import Architecture
from ..deployment import Deployment, Outline
from ..formats import PACKED, PLAIN, CodedFormat, Format, QuantisedFormat
from ..machine.machine import Machine
from ..model import weight_demand
from ..network.decoder import Decoder
from ..parallel.layout import Layout, Placement
from ..parallel.mesh import MeshShape, check_mesh, choose_mesh, workable_meshes
from ..parallel.placement import read_placement
from ..weights.matrices import with_weight_dtype
from .options import ModelOptions, smaller_expert_dtypes
from .task import Task


def plan(architecture: Architecture, machine: Machine, task: Task) -> Deployment:
    """On the options' mesh, or else on the best of all devices that fits. An error names flag values that would fit."""
    options, training = task.options, task.work == "training"
    asked = None if options.mesh is None else MeshShape.parse(options.mesh)
    if asked:
        check_mesh(asked, architecture, machine.devices, machine.processes)
    workable = workable_meshes(architecture, machine.devices, machine.host_devices, task.sequences, training)
    on_mesh = functools.cache(functools.partial(plan_on, architecture, machine, task))
    try:
        deployment = on_mesh(choose_mesh(asked, workable, on_mesh))
    except DoesNotFit as error:
        raise DoesNotFit(f"{error}{smaller_formats(architecture, machine, task, asked or workable[0])}") from None
    if options.expert_placement is None:
        return deployment
    placement = read_placement(options.expert_placement, architecture, deployment.layout.parts("experts"))
    return deployment.revise(placement=placement)


def plan_on(
    architecture: Architecture,
    machine: Machine,
    task: Task,
    mesh: MeshShape,
    placement: Placement | None = None,
    raw_experts: int = 0,
    may_pack: bool = True,
) -> Deployment:
    """On one mesh. `raw_experts` of a device are known not to pack."""
    given = {"architecture": architecture, "machine": machine, "task": task, "mesh": mesh, "placement": placement}
    outline = _outline(architecture, machine, task, mesh, placement)
    policy = load_policy(task.options.paging_policy, *architecture.routing_sizes)

    def in_format(format: Format, raw_experts: int = 0) -> Deployment:
        if refusal := format.refusal(outline.layout, outline.dtype, outline.backend):
            raise UserError(refusal)
        backend = format.kernels(outline.layout, outline.dtype, outline.backend, task.work != "serving")
        own = dataclasses.replace(outline, backend=backend)
        weights = dataclasses.replace(_weights(own, machine, task, format), raw_experts=raw_experts)
        demand, limits = task.size(own, weights)
        memory, revise = plan_memory(demand, own.budget), functools.partial(plan_on, **given)
        return Deployment(**vars(own), format=format, policy=policy, plan=memory, limits=limits, revise=revise)

    options = task.options
    asked = _asked_format(outline, options)
    if asked != PLAIN or options.pack_experts is False or not may_pack or architecture.moe is None:
        return in_format(asked)
    if options.pack_experts:
        return in_format(PACKED, raw_experts)
    if PACKED.refusal(outline.layout, outline.dtype, outline.backend):
        return in_format(PLAIN)
    try:
        plain = in_format(PLAIN)
    except UserError:
        return in_format(PACKED, raw_experts)
    if _packing_pays(plain, task, _weights(outline, machine, task, PACKED), raw_experts):
        with contextlib.suppress(UserError):
            if (packed := in_format(PACKED, raw_experts)).plan.slots >= plain.plan.slots:
                return packed
    return plain


def best_kernels(layout: Layout, machine: Machine, options: ModelOptions) -> Backend:
    """With the user's choices, and before any failure."""
    return options.kernel_choice.apply(machine.kernels(layout.local, options.dtype))


def smaller_formats(architecture: Architecture, machine: Machine, task: Task, mesh: MeshShape) -> str:
    """Sentences for the error of a task that does not fit: what each quantised format would need."""
    offers, outline = "", _outline(architecture, machine, task, mesh)
    sizes = outline.layout, outline.dtype, outline.backend
    for name in () if CodedFormat.of(*sizes) else smaller_expert_dtypes(task.options.expert_dtype):
        if (format := QuantisedFormat(name)).refusal(*sizes):
            continue
        options, verdict = dataclasses.replace(task.options, expert_dtype=name, pack_experts=None), "fits"
        try:
            plan_on(architecture, machine, dataclasses.replace(task, options=options), mesh)
        except UserError:
            verdict = "does not fit either"
        # With this task's KV cache, since that of one which fits grows into the spare memory.
        demand, _ = task.size(outline, _weights(outline, machine, task, _asked_format(outline, task.options)))
        needs = least_memory(format.sized(demand, *sizes, under_lora=False))
        offers += f". The lossy --expert_dtype={name} {verdict}: it needs {needs}"
    return offers


def _outline(
    architecture: Architecture, machine: Machine, task: Task, mesh: MeshShape, placement: Placement | None = None
) -> Outline:
    options, dtype = task.options, jnp.dtype(task.options.dtype)
    if options.weight_dtype:
        architecture = with_weight_dtype(architecture, options.weight_dtype, experts=not options.expert_dtype)
    layout = Layout(architecture, mesh, placement=placement)
    backend = machine.findings.apply(best_kernels(layout, machine, options), dtype, options.kernel_choice.ops)
    budget = machine.budget(mesh.devices, options.device_memory, options.host_memory, options.resident_experts)
    outline = Outline(layout, dtype, _for_dense_matrices(layout, dtype, backend), budget)
    reason = task.missing_kernel(outline)
    return dataclasses.replace(outline, backend=backend.fall_back(reason)) if reason else outline


def _for_dense_matrices(layout: Layout, dtype: np.dtype, backend: Backend) -> Backend:
    """With XLA in the place of a kernel that cannot take one of the quantised ones."""
    architecture = layout.architecture
    if not architecture.encodings or not backend.is_pallas("linear"):
        return backend
    for _, path, parameter in Decoder(architecture, dtype, None, backend, layout).parameters():
        for matrix in set(parameter.coded) if path != "embedding" or architecture.tied_head else ():
            if reason := linear.unsupported(matrix, dtype, backend):
                return backend.without("linear", f"XLA computes linear for {path}: {reason}")
    return backend


def _asked_format(outline: Outline, options: ModelOptions) -> Format:
    if coded := CodedFormat.of(outline.layout, outline.dtype, outline.backend):
        if options.expert_dtype or options.pack_experts:
            flag = "--expert_dtype" if options.expert_dtype else "--pack_experts"
            raise UserError(f"The experts are already quantised ({coded.name}), and are run so; leave out {flag}")
        return coded
    return QuantisedFormat(options.expert_dtype) if options.expert_dtype else PLAIN


def _weights(outline: Outline, machine: Machine, task: Task, format: Format) -> Demand:
    plain = weight_demand(outline.architecture, outline.dtype, outline.layout, outline.backend)
    plain = dataclasses.replace(plain, host_devices=min(outline.mesh.devices, machine.host_devices))
    return format.sized(plain, outline.layout, outline.dtype, outline.backend, task.work != "serving")


def _packing_pays(plain: Deployment, task: Task, packed: Demand, raw_experts: int) -> bool:
    """A training step's arithmetic can hide its copies, but never the unpacking.

    In serving, a miss costs an accelerator far more than unpacking does. A CPU gains only if its kernel unpacks as it
    reads, but then also with every expert resident, since decoding waits for memory.
    """
    if task.work == "training":
        return False
    if plain.backend.platform != "cpu":
        return plain.plan.paged
    demand = plain.plan.demand
    shrinks = packed.all_experts + raw_experts * demand.expert_bytes < demand.all_experts
    return PACKED.read_in_kernel(plain.backend, task.work != "serving") and (plain.plan.paged or shrinks)
