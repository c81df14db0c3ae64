"""From a user's options to a loaded model on this machine."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels import packing, quantised
from ..kernels.backend import Backend
from ..paging.budget import Demand, Limits, MemoryPlan, least_memory, plan_memory
from ..paging.buffers import Memories
from ..paging.errors import DoesNotFit, UserError
from ..paging.policy import Policy
from ..paging.policy_names import DEFAULT_POLICY, load_policy
from ..paging.probe import working_miss_copy
from . import processes
from .architecture import Architecture
from .backends import choose_backend, generation_of, quantised_backend
from .checked import Findings
from .device import check_pinned_limit, memory_limits, open_device
from .layout import Layout, Placement
from .mesh import MeshShape, check_mesh, choose_mesh, workable_meshes
from .model import (
    Model,
    Progress,
    describe_model,
    no_progress,
    packed_demand,
    quantised_demand,
    weight_demand,
)
from .placement import read_placement
from .random_weights import RandomWeights
from .reading import load_weights, with_raw_experts
from .source import DEFAULT_MODEL, ModelSource
from .spreading import memories_on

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

    def __post_init__(self) -> None:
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
    """The devices of all of a job's processes."""

    devices: list[Any]
    host_devices: int
    limits: Limits  # From `memory_limits`.
    options: ModelOptions
    findings: Findings

    @classmethod
    def open(cls, options: ModelOptions) -> "Machine":
        open_device(budgeted=options.device_memory is not None)
        devices = jax.devices() if processes.count() > 1 else jax.local_devices()
        limits = memory_limits(options.device_memory, options.host_memory, options.resident_experts)
        return cls(devices, processes.host_devices(), limits, options, Findings.shared(jax.local_devices()[0]))

    def target(self, architecture: Architecture, mesh: MeshShape) -> Target:
        options, limits, device = self.options, self.limits, jax.local_devices()[0]
        dtype, own = jnp.dtype(options.dtype), Layout(architecture, mesh).local
        backend = self.findings.apply(choose_backend(device.platform, generation_of(device), own, dtype), dtype)
        if device.platform == "gpu" and architecture.moe:
            backend = working_miss_copy(backend, Memories.of(device))
        if limits.combined is not None:
            limits = dataclasses.replace(limits, combined=limits.combined // min(mesh.devices, self.host_devices))
        memories = memories_on(mesh, self.devices)
        return Target(
            dtype, backend, memories, limits, None, options.pack_experts, mesh=mesh, host_devices=self.host_devices
        ).quantised(architecture, options.expert_dtype)

    def choose_target(
        self,
        architecture: Architecture,
        plan: Callable[[Target], object] = lambda target: None,
        sequences: int | None = None,
        training: bool = False,
    ) -> Target:
        """On the options' mesh, or else on the best of all devices for which `plan` raises no `UserError`."""
        options, count = self.options, len(self.devices)
        asked = None if options.mesh is None else MeshShape.parse(options.mesh)
        if asked:
            check_mesh(asked, architecture, count, processes.count())
        policy = load_policy(options.paging_policy, *architecture.routing_sizes)
        workable = workable_meshes(architecture, count, self.host_devices, sequences, training)
        target_on = functools.cache(functools.partial(self.target, architecture))  # On a GPU, each compiles a probe.
        target = target_on(choose_mesh(asked, workable, lambda mesh: plan(target_on(mesh))))
        if options.expert_placement is not None:
            parts = target.layout(architecture).parts("experts")
            target = dataclasses.replace(
                target, placement=read_placement(options.expert_placement, architecture, parts)
            )
        processes.require_same(
            {"the mesh": str(target.mesh), "a placement with checksum": hash(target.placement or ())},
            "give them all the same flags and files",
        )
        return dataclasses.replace(target, policy=policy)


def local_target(architecture: Architecture, options: ModelOptions) -> Target:
    """On the options' mesh, or else on this machine's first device."""
    return Machine.open(dataclasses.replace(options, mesh=options.mesh or str(MeshShape()))).choose_target(architecture)


def load_model(
    source: ModelSource, target: Target, job: JobDemand, options: ModelOptions, progress: Progress = no_progress
) -> Model:
    """Refuses a model that does not fit before it is downloaded, and a damaged one before it is read."""
    described = target.describe(source.architecture, job)
    check_pinned_limit(target.backend.platform, described.plan.host_bytes)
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
    model, raw = load_weights(described, weights, progress)
    return with_raw_experts(model, raw, described.plan) if described.plan.demand.raw_experts else model
