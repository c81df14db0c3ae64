"""From a model's shapes, a machine and a task to a `Deployment`. It touches no device and reads no weights.

`serve`, `finetune`, `plan` and `check` all get theirs here, so a prediction is of what the real command would do.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...common.errors import DoesNotFit, HostIsShort, UserError
from ...kernels import linear
from ...kernels.backend import LEFT_TO_XLA, Backend
from ...paging.budget import Demand, least_memory, plan_memory
from ...paging.policies.names import load_policy
from ..architecture import Architecture
from ..deployment import Deployment, Outline
from ..formats import PACKED, PLAIN, CodedFormat, Format, QuantisedFormat
from ..machine.machine import Machine
from ..model import weight_demand
from ..network.decoder import ANY_CPU, Decoder
from ..parallel.layout import Layout, Placement
from ..parallel.mesh import MeshShape, check_mesh, plan_on_best_mesh, workable_meshes
from ..parallel.placement import read_placement
from .options import ModelOptions
from .task import Task

_MARGIN, _TRAINING_MARGIN = 2**30, 2**31  # Of a CPU's free memory, when experts are on disk.


def plan(architecture: Architecture, machine: Machine, task: Task) -> Deployment:
    """On the options' mesh, or else on the best of all devices that fits. An error names flag values that would fit."""
    options, training = task.options, task.work(architecture) == "training"
    asked = None if options.mesh is None else MeshShape.parse(options.mesh)
    if asked:
        check_mesh(asked, architecture, machine.devices, machine.processes)
    workable = workable_meshes(architecture, machine.devices, machine.host_devices, task.sequences, training)
    on_mesh = functools.partial(plan_on, architecture, machine, task)
    try:  # The pools of some meshes hold the experts several times, so a later one may need no disk.
        deployment = plan_on_best_mesh(asked, workable, on_mesh, lambda planned: planned.plan.on_disk)
    except DoesNotFit as error:
        tried = architecture, machine, task, asked or workable[0]
        raise DoesNotFit(". ".join([str(error), *task.advice(_outline(*tried))]) + smaller_formats(*tried)) from None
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
    """On one mesh. `raw_experts` of a device are known not to pack. Experts stay on disk only if they must."""
    if task.writes_weights:
        machine, may_pack = dataclasses.replace(machine, has_disk=False), False
    given = {"architecture": architecture, "machine": machine, "task": task, "mesh": mesh, "placement": placement}

    def planned(on_disk: bool) -> Deployment:
        outline = _outline(architecture, machine, task, mesh, placement, on_disk)
        return _in_best_format(outline, machine, task, raw_experts, may_pack, functools.partial(plan_on, **given))

    try:
        return planned(on_disk=False)
    except HostIsShort:
        if not machine.has_disk:
            raise
    return planned(on_disk=True)


def _in_best_format(
    outline: Outline, machine: Machine, task: Task, raw_experts: int, may_pack: bool, revise: Callable[..., Deployment]
) -> Deployment:
    architecture = outline.architecture
    policy = load_policy(task.options.paging_policy, *architecture.routing_sizes, architecture.drafter is not None)

    def in_format(format: Format, raw_experts: int = 0) -> Deployment:
        own = _for_format(outline, task, format)
        weights = dataclasses.replace(_weights(own, machine, task, format), raw_experts=raw_experts)
        demand, limits = task.size(own, weights)
        memory = plan_memory(demand, own.budget)
        return Deployment(**vars(own), format=format, policy=policy, plan=memory, limits=limits, revise=revise)

    options = task.options
    asked = _asked_format(outline.layout, outline.dtype, outline.backend, options)
    if asked != PLAIN or options.pack_experts is False or not may_pack or architecture.moe is None:
        return in_format(asked)
    if options.pack_experts:
        return in_format(PACKED, raw_experts)
    if PACKED.refusal(outline.layout, outline.dtype, outline.backend):
        return in_format(PLAIN)
    try:
        plain = in_format(PLAIN)
    except HostIsShort as error:
        try:
            return in_format(PACKED, raw_experts)
        except DoesNotFit as other:  # Plain ones need no buffer to unpack into, so they may fit with a disk.
            raise other if isinstance(other, HostIsShort) else error from None
    except UserError:
        return in_format(PACKED, raw_experts)
    if task.work(architecture) != "training" or _training_waits_for_copies(plain):
        with contextlib.suppress(UserError):
            if _packing_pays(plain, packed := in_format(PACKED, raw_experts), task):
                return packed
    return plain


def best_kernels(layout: Layout, machine: Machine, options: ModelOptions) -> Backend:
    """With the user's choices, and before any failure."""
    return options.kernel_choice.apply(machine.kernels(layout.local, options.dtype))


def check_formats(architecture: Architecture, options: ModelOptions) -> None:
    """Refuses those that no machine could run this model in."""
    layout, dtype = Layout(options.applied_to(architecture)), jnp.dtype(options.dtype)
    if layout.architecture.encodings:
        weight_demand(layout.architecture, dtype)
    if refusal := _asked_format(layout, dtype, ANY_CPU, options).refusal(layout, dtype, ANY_CPU):
        raise UserError(refusal)


def lossy_changes(architecture: Architecture, task: Task, fits: Callable[[Task], bool]) -> dict[str, tuple[Task, bool]]:
    """By flag, each that this model can take, and whether it `fits`. Dense weights come only as a last resort."""

    def tried(name: str) -> dict[str, tuple[Task, bool]]:
        found = {}
        for flag, options in {} if architecture.encodings else task.options.smaller(name).items():
            with contextlib.suppress(UserError):
                check_formats(architecture, options)
                found[flag] = (changed := dataclasses.replace(task, options=options)), fits(changed)
        return found

    kv = {flag: (changed, fits(changed)) for flag, changed in task.with_smaller_kv().items()}
    experts = tried("expert_dtype")
    return kv | experts | ({} if any(verdict for _, verdict in experts.values()) else tried("weight_dtype"))


def smaller_formats(architecture: Architecture, machine: Machine, task: Task, mesh: MeshShape) -> str:
    """Sentences for the error of a task that does not fit: what each lossy format would need."""

    def fits(task: Task) -> bool:
        with contextlib.suppress(UserError):
            return bool(plan_on(architecture, machine, task, mesh))
        return False

    def sized(task: Task, limits: Any = None) -> tuple[Demand, Any]:
        outline = _outline(architecture, machine, task, mesh)
        format = _asked_format(outline.layout, outline.dtype, outline.backend, task.options)
        outline = _for_format(outline, task, format)
        return task.size(outline, _weights(outline, machine, task, format), limits)

    # Each has this task's sizes, since the KV cache of one that fits grows into the spare memory.
    offers, (demand, limits) = "", sized(task)
    try:
        kv_matters = plan_memory(dataclasses.replace(demand, kv=0), _outline(architecture, machine, task, mesh).budget)
    except UserError:
        kv_matters = False
    for flag, (changed, it_fits) in lossy_changes(architecture, task, fits).items():
        if it_fits or kv_matters or changed.kv_dtype == task.kv_dtype:
            with contextlib.suppress(UserError):  # This mesh may not take it.
                needs = least_memory(sized(changed, limits)[0])
                offers += f". The lossy {flag} {'fits' if it_fits else 'does not fit either'}: it needs {needs}"
    return offers


def _outline(
    architecture: Architecture,
    machine: Machine,
    task: Task,
    mesh: MeshShape,
    placement: Placement | None = None,
    on_disk: bool = False,
) -> Outline:
    options, dtype = task.options, jnp.dtype(task.options.dtype)
    layout = Layout(options.applied_to(architecture), mesh, placement=placement)
    backend = machine.findings.apply(best_kernels(layout, machine, options), dtype, options.kernel_choice.ops)
    training = task.work(architecture) == "training"
    ops = {mixer.kernel(training)[0] for mixer in architecture.mixers}
    if lacking := sorted(ops.intersection(LEFT_TO_XLA.get(backend.name, ()))):
        backend = backend.changed(f"XLA computes {', '.join(lacking)}, for lack of a Pallas kernel")
    budget = machine.budget(mesh.devices, options.device_memory, options.host_memory, options.resident_experts, on_disk)
    if on_disk and budget.combined:  # The slots would otherwise leave the runtime and the system nothing.
        margin = (_TRAINING_MARGIN if training else _MARGIN) // mesh.devices
        budget = dataclasses.replace(budget, combined=budget.combined - min(margin, budget.combined // 8))
    outline = Outline(layout, dtype, task.kv_dtype, _for_dense_matrices(layout, dtype, backend), budget)
    reason = task.missing_kernel(outline)
    backend = backend.fall_back(reason) if reason else outline.backend
    return dataclasses.replace(outline, backend=dataclasses.replace(backend, miss_copy="host") if on_disk else backend)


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


def _for_format(outline: Outline, task: Task, format: Format) -> Outline:
    sizes = outline.layout, outline.dtype, outline.backend
    if refusal := format.refusal(*sizes):
        raise UserError(refusal)
    return dataclasses.replace(outline, backend=format.kernels(*sizes, task.work(outline.architecture) != "serving"))


def _asked_format(layout: Layout, dtype: np.dtype, backend: Backend, options: ModelOptions) -> Format:
    if coded := CodedFormat.of(layout, dtype, backend):
        if options.expert_dtype or options.pack_experts:
            flag = "--expert_dtype" if options.expert_dtype else "--pack_experts"
            raise UserError(f"The experts are already quantised ({coded.name}), and are run so; leave out {flag}")
        return coded
    return QuantisedFormat(options.expert_dtype) if options.expert_dtype else PLAIN


def _weights(outline: Outline, machine: Machine, task: Task, format: Format) -> Demand:
    plain = weight_demand(outline.architecture, outline.dtype, outline.layout, outline.backend)
    plain = dataclasses.replace(plain, host_devices=min(outline.mesh.devices, machine.host_devices))
    return format.sized(
        plain, outline.layout, outline.dtype, outline.backend, task.work(outline.architecture) != "serving"
    )


def _training_waits_for_copies(plain: Deployment) -> bool:
    """A GPU's link takes several times as long as a step's arithmetic, even with the unpacking in its kernels."""
    return plain.backend.platform == "gpu" and plain.plan.paged and PACKED.read_in_kernel(plain.backend, True)


def _packing_pays(plain: Deployment, packed: Deployment, task: Task) -> bool:
    """A miss costs an accelerator far more than unpacking does, and so does a KV cache that is short of room.

    A CPU gains only if its kernel unpacks as it reads, but then also with every expert resident, since decoding waits
    for memory.
    """
    before, after = plain.plan.demand, packed.plan.demand
    if packed.plan.slots < plain.plan.slots:
        return False
    if plain.backend.platform != "cpu":
        return plain.plan.paged or after.kv >= 2 * before.kv > 0
    shrinks = after.all_experts + after.raw_experts * before.expert_bytes < before.all_experts
    under_lora = task.work(plain.architecture) != "serving"
    return PACKED.read_in_kernel(plain.backend, under_lora) and (plain.plan.paged or shrinks)
