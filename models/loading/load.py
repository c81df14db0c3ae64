"""From a user's options to a loaded model on this machine."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ...common.errors import DoesNotFit, UserError
from ...common.progress import Progress, no_progress
from ...kernels import packing
from ...kernels.backend import Backend
from ...kernels.formats import quantised
from ...paging.budget import Demand, Limits, MemoryPlan, least_memory, plan_memory
from ...paging.policies.base import Policy
from ...paging.policies.names import DEFAULT_POLICY, load_policy
from ...paging.pools.buffers import Memories
from ..architecture import Architecture
from ..machine import allocators
from ..machine.backends import choose_backend, quantised_backend
from ..machine.device import configure_jax, free_host_memory
from ..machine.findings import Findings
from ..machine.hardware import Hardware, is_open, survey
from ..machine.kernel_choice import KernelChoice
from ..model import Model, describe_model, packed_demand, quantised_demand, weight_demand
from ..parallel import processes
from ..parallel.layout import Layout, Placement
from ..parallel.mesh import MeshShape, check_mesh, choose_mesh, workable_meshes
from ..parallel.placement import read_placement
from ..parallel.spreading import memories_on
from ..trials import first_run
from ..trials.first_run import Work
from ..weights.random import RandomWeights
from ..weights.source import DEFAULT_MODEL, ModelSource
from .reading import load_weights, with_raw_experts

DTYPES = ("bfloat16", "float32")
EXPERT_DTYPES = tuple(quantised.BITS)

_log = logging.getLogger(__name__)

# Adds what a job needs to the weights' `Demand`.
type JobDemand = Callable[[Architecture, Demand], Demand]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The settings of every command that runs a model. Sizes are in bytes."""

    model: str = DEFAULT_MODEL
    dtype: str = "bfloat16"
    device_memory: int | None = None
    host_memory: int | None = None
    resident_experts: float | None = None
    random_weights: bool = False
    paging_policy: str = DEFAULT_POLICY
    pack_experts: bool | None = None  # None packs where it pays, or where the model would not fit otherwise.
    mesh: str | None = None  # As `MeshShape.parse` takes it. None uses every device.
    expert_placement: str | None = None  # A routing trace to place the experts by.
    expert_dtype: str | None = None  # One of `EXPERT_DTYPES` to quantise the experts to.
    revision: str | None = None  # The branch, tag or commit of a hub model.
    kernels: str | None = None  # As `KernelChoice.parse` takes it.

    @property
    def kernel_choice(self) -> KernelChoice:
        return KernelChoice.parse(self.kernels)

    def __post_init__(self) -> None:
        KernelChoice.parse(self.kernels)
        if self.mesh is not None:
            MeshShape.parse(self.mesh)
        if self.dtype not in DTYPES:
            raise UserError(f"The dtype {self.dtype!r} is not supported; use {' or '.join(DTYPES)}")
        if self.expert_dtype not in (None, *EXPERT_DTYPES):
            raise UserError(f"--expert_dtype={self.expert_dtype} is not supported; use {' or '.join(EXPERT_DTYPES)}")
        if self.expert_dtype and self.pack_experts:
            raise UserError("Quantised experts cannot be packed too; leave out --pack_experts or --expert_dtype")


def smaller_expert_dtypes(expert_dtype: str | None) -> tuple[str, ...]:
    """Those that take less memory, the mildest first."""
    return EXPERT_DTYPES[EXPERT_DTYPES.index(expert_dtype) + 1 :] if expert_dtype else EXPERT_DTYPES


@dataclasses.dataclass(frozen=True)
class Target:
    """Where and how a model runs, on this machine or on one that is only compiled for."""

    dtype: np.dtype
    backend: Backend
    memories: Memories
    limits: Limits
    policy: Policy | None = None  # None for the default.
    pack_experts: bool | None = False  # As in `ModelOptions`.
    adapts_experts: bool = False  # The kernels for LoRA on experts take no packed weights.
    packs_for_speed: bool = True  # If not, the default packs only a model that would not fit otherwise.
    mesh: MeshShape = dataclasses.field(default_factory=MeshShape)  # That of `memories`.
    host_devices: int | None = None  # The most that one host has. None if one has them all.
    placement: Placement | None = None
    expert_dtype: str | None = None  # Set it with `quantised`.

    def quantised(self, architecture: Architecture, expert_dtype: str | None) -> "Target":
        """With the experts in that format, if there is one, and kernels that read it."""
        if expert_dtype is None:
            return self
        own = self.layout(architecture).local
        if own.moe is None:
            raise UserError("This model has no experts to quantise; leave out --expert_dtype")
        if self.mesh.tensor > 1 and own.moe.width % quantised.GROUP:
            raise UserError(
                f"tensor={self.mesh.tensor} would cut through the groups of {quantised.GROUP} in which experts are "
                "quantised; use a --mesh without it, or leave out --expert_dtype"
            )
        backend = quantised_backend(self.backend, own, self.dtype, expert_dtype, self.adapts_experts)
        return dataclasses.replace(self, backend=backend, expert_dtype=expert_dtype)

    def under_lora(self, architecture: Architecture) -> "Target":
        """For a job whose experts go through the kernels of `expert_train`."""
        return dataclasses.replace(self, adapts_experts=True).quantised(architecture, self.expert_dtype)

    def layout(self, architecture: Architecture) -> Layout:
        return Layout(architecture, self.mesh, self.memories and self.memories.mesh, self.placement)

    def describe(self, architecture: Architecture, job: JobDemand, raw_experts: int = 0) -> Model:
        """Plans the memory, or raises an error with flag values that fit. `raw_experts` are known not to pack."""
        try:
            plan = self._plan(architecture, job, raw_experts)
        except DoesNotFit as error:
            raise DoesNotFit(f"{error}{self._smaller_formats(architecture, job)}") from None
        return describe_model(self.layout(architecture), self.dtype, self.backend, plan, self.memories, self.policy)

    def _weights(self, architecture: Architecture) -> Demand:
        layout, on_host = self.layout(architecture), min(self.mesh.devices, self.host_devices or self.mesh.devices)
        weights = dataclasses.replace(weight_demand(architecture, self.dtype, layout), host_devices=on_host)
        return quantised_demand(weights, layout.local, self.expert_dtype) if self.expert_dtype else weights

    def _smaller_formats(self, architecture: Architecture, job: JobDemand) -> str:
        """Sentences for the error of a job that does not fit."""
        offers, own = "", self.layout(architecture).local
        for name in smaller_expert_dtypes(self.expert_dtype):
            with contextlib.suppress(UserError):
                other, verdict = self.quantised(architecture, name), "does not fit either"
                with contextlib.suppress(UserError):
                    other._plan(architecture, job, 0)
                    verdict = "fits"
                # With this job's KV cache, since that of one which fits grows into the spare memory.
                needs = least_memory(quantised_demand(job(architecture, self._weights(architecture)), own, name))
                offers += f". The lossy --expert_dtype={name} {verdict}: it needs {needs}"
        return offers

    def _plan(self, architecture: Architecture, job: JobDemand, raw_experts: int) -> MemoryPlan:
        layout, weights = self.layout(architecture), self._weights(architecture)
        moe = layout.local.moe

        def plan(weights: Demand) -> MemoryPlan:
            return plan_memory(job(architecture, weights), self.limits)

        if moe is None or self.pack_experts is False or self.expert_dtype:
            return plan(weights)
        reason = packing.unsupported(moe.width, architecture.hidden, self.dtype, self.backend)
        if architecture.moe and moe.width * self.mesh.tensor != architecture.moe.width:
            reason = f"tensor={self.mesh.tensor} pads them with zeros"
        if reason:
            if self.pack_experts:
                raise UserError(f"These experts cannot be packed, as {reason}; leave out --pack_experts")
            return plan(weights)
        fused = packing.fuses(self.backend) and not self.adapts_experts
        packed = packed_demand(weights, layout.local, fused, raw_experts)
        plain = None
        if not self.pack_experts:
            with contextlib.suppress(UserError):
                plain = plan(weights)
        if plain is None:
            return plan(packed)
        # A miss costs an accelerator far more than unpacking does. A CPU gains only if its kernel unpacks as it reads,
        # but then also with every expert resident, since decoding waits for memory.
        shrinks = packed.all_experts + raw_experts * weights.expert_bytes < weights.all_experts
        pays = fused and (plain.paged or shrinks) if self.backend.platform == "cpu" else plain.paged
        if self.packs_for_speed and pays:
            with contextlib.suppress(UserError):
                if (smaller := plan(packed)).slots >= plain.slots:
                    return smaller
        return plain


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices of all of a job's processes. An accelerator is opened only at the end of `choose_target`."""

    options: ModelOptions
    hardware: Hardware  # This process's.
    devices: int
    host_devices: int  # The most that share one host.
    usable: tuple[int, ...]  # As in `Hardware`, for the first n devices at place n - 1.
    free_host: int
    findings: Findings

    @classmethod
    def open(cls, options: ModelOptions) -> "Machine":
        configure_jax()
        own = survey()
        processes.keep_in_step(own.platform)
        everyone, free = zip(*processes.gather((own, free_host_memory())), strict=True)
        usable = tuple(itertools.accumulate((size for each in everyone for size in each.usable), min))
        devices, on_host = sum(each.devices for each in everyone), processes.host_devices(own.devices)
        return cls(options, own, devices, on_host, usable, min(free), Findings.read(own.device_kind).shared())

    def limits(self, mesh: MeshShape) -> Limits:
        """The user's budgets, within what is free. On a CPU, the limits of a "device" are those of its whole host."""
        options, on_host = self.options, min(mesh.devices, self.host_devices)

        def budget(asked: int | None, free: int) -> int:
            return free if asked is None else min(asked, free)

        if self.hardware.platform == "cpu":
            device = self.free_host if options.device_memory is None else options.device_memory
            host = budget(options.host_memory, self.free_host)
            return Limits(device, host, options.resident_experts, combined=self.free_host // on_host)
        host = budget(options.host_memory, max(self.free_host - on_host * allocators.PINNED_MARGIN, 0))
        return Limits(budget(options.device_memory, self.usable[mesh.devices - 1]), host, options.resident_experts)

    def best_backend(self, architecture: Architecture, mesh: MeshShape) -> Backend:
        """With the user's choices, and before any failure."""
        platform, generation, own = self.hardware.platform, self.hardware.generation, Layout(architecture, mesh).local
        return self.options.kernel_choice.apply(choose_backend(platform, generation, own, self.options.dtype))

    def target(self, architecture: Architecture, mesh: MeshShape) -> Target:
        """To plan with: its memories are on no device."""
        options, dtype = self.options, jnp.dtype(self.options.dtype)
        backend = self.findings.apply(self.best_backend(architecture, mesh), dtype, options.kernel_choice.ops)
        sizes = {"mesh": mesh, "host_devices": self.host_devices}
        return Target(
            dtype, backend, memories_on(mesh, None), self.limits(mesh), None, options.pack_experts, **sizes
        ).quantised(architecture, options.expert_dtype)

    def choose_target(
        self,
        architecture: Architecture,
        describe: Callable[[Target], Model] | None = None,
        sequences: int | None = None,
        work: Work = "serving",
    ) -> Target:
        """On the options' mesh, or else on the best of all devices for which `describe` raises no `UserError`.

        On an accelerator, the described model's kernels are tried first, and the allocators are sized to its plan.
        """
        options = self.options
        asked = None if options.mesh is None else MeshShape.parse(options.mesh)
        if asked:
            check_mesh(asked, architecture, self.devices, processes.count())
        policy = load_policy(options.paging_policy, *architecture.routing_sizes)
        workable = workable_meshes(architecture, self.devices, self.host_devices, sequences, work == "training")
        mesh = choose_mesh(asked, workable, lambda mesh: (describe or id)(self.target(architecture, mesh)))
        placement = None
        if options.expert_placement is not None:
            parts = Layout(architecture, mesh).parts("experts")
            placement = read_placement(options.expert_placement, architecture, parts)
        processes.require_same(
            {"the mesh": str(mesh), "a placement with checksum": hash(placement or ())},
            "give them all the same flags and files",
        )

        def target_of(machine: Machine) -> Target:
            return dataclasses.replace(machine.target(architecture, mesh), policy=policy, placement=placement)

        machine = self
        if describe and self.hardware.platform in first_run.PLATFORMS:
            while tried := machine._after_trials(model := describe(target_of(machine)), work):
                machine = tried
            self._size_allocators(model)
        devices = jax.devices() if processes.count() > 1 else jax.local_devices()
        return dataclasses.replace(target_of(machine), memories=memories_on(mesh, devices))

    def _after_trials(self, model: Model, work: Work) -> "Machine | None":
        """None if no process had a kernel left to try."""
        options, best = self.options, self.best_backend(model.architecture, model.mesh)
        use, forced = first_run.Use.of(model, work), options.kernel_choice.ops
        found = first_run.try_kernels(use, self.hardware, self.findings, options.model, best, forced)
        if not any(processes.gather(found != Findings())):
            return None
        return dataclasses.replace(self, findings=self.findings.joined(found).shared())

    def _size_allocators(self, model: Model) -> None:
        own, budget = self.hardware, self.limits(model.mesh).device
        if not is_open():
            wanted = allocators.settings(
                own.platform, budget, own.total, model.plan, min(own.devices, model.mesh.devices)
            )
            os.environ.update({name: value for name, value in wanted.items() if name not in os.environ})


def local_target(architecture: Architecture, options: ModelOptions) -> Target:
    """On the options' mesh, or else on this machine's first device."""
    return Machine.open(dataclasses.replace(options, mesh=options.mesh or str(MeshShape()))).choose_target(architecture)


def load_model(
    source: ModelSource, target: Target, job: JobDemand, options: ModelOptions, progress: Progress = no_progress
) -> Model:
    """Refuses a model that does not fit before it is downloaded, and a damaged one before it is read."""
    described = target.describe(source.architecture, job)
    allocators.check_pinned_limit(target.backend.platform, described.plan.pool_bytes)
    if described.plan.paged and target.backend.miss_copy == "host" and target.mesh.devices > 1:
        raise UserError(f"Paging here works on one device only ({target.backend.reason}); use --mesh={MeshShape()}")
    weights = RandomWeights(source.architecture, target.dtype) if options.random_weights else source.open_checkpoint()
    if weights.architecture != source.architecture:
        described = target.describe(weights.architecture, job)
    model, raw = load_weights(described, weights, progress)
    if not (count := max(processes.gather(max(map(len, raw.values()))))):  # Every device runs the same program.
        return model
    try:
        described = target.describe(weights.architecture, job, count)
    except UserError:
        described = dataclasses.replace(target, pack_experts=False).describe(weights.architecture, job)
    if described.plan.demand.raw_experts and described.plan.paged == model.plan.paged:
        return with_raw_experts(model, raw, described.plan)
    _log.info("%d experts do not pack, which changes the memory plan; loading again", count)
    del model, raw
    allocators.check_pinned_limit(target.backend.platform, described.plan.pool_bytes)
    model, raw = load_weights(described, weights, progress)
    return with_raw_experts(model, raw, described.plan) if described.plan.demand.raw_experts else model
