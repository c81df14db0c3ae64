"""All of `pagedmoe check` for one model on this device: kernels, plans, the pager, the host link and the peers.

Everything that touches the device runs in child processes, so a kernel that crashes or hangs costs only its own result.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ...kernels import packing
from ...kernels.backend import Backend
from ...kernels.expert_ffn.routed import rank_plans
from ...kernels.plans import Plan
from ...models.architecture import Architecture
from ...models.machine.backends import choose_backend
from ...models.machine.findings import Failure, Findings, build_of
from ...models.machine.hardware import Hardware
from ...models.trials.arrays import Case
from ...models.trials.attempt import KernelResult
from ...models.trials.cases import fitting_experts, kernel_cases
from ...models.trials.isolation import FirstDevice, Suite, attempt_all, on_device
from ...models.trials.pager import pager_cases
from ...models.trials.routed import expert_layer, routed_case
from ...models.trials.stored import PACKED
from .contest import CONTEXT
from .timing import KernelTiming, time_beside_peers

_PLANS_TRIED = 3  # Of those predicted to be fastest.
_LEAST_GAIN = 1.03  # Over the predicted one. Less could be noise.
_LEAST_SECONDS = 1e-4  # The host takes about half as long to start a call on a GPU, so shorter times are ties.


class Sizes(NamedTuple):
    tokens: int  # Of a prefill or a training step.
    expert_bytes: int  # A layer keeps only as many experts as fit this, except to choose plans or to meet the peers.
    buckets: tuple[int, ...]  # The steps to choose plans for.
    contest: tuple[int, ...]  # The steps to time beside the peers.
    context: int


ON_ACCELERATOR = Sizes(1024, 2**30, (1, 4, 16, 64, 256, 1024, 2048), (1, 16, 256, 4096), CONTEXT)
ON_CPU = Sizes(64, 2**27, (1, 16), (1, 16), 256)


class DeviceCheck:
    """Its steps add to `findings`, so each runs with what the ones before have found."""

    def __init__(self, model: str, architecture: Architecture, hardware: Hardware, dtype: str) -> None:
        self.model, self.architecture, self.hardware, self.findings = model, architecture, hardware, Findings()
        self.sizes = ON_CPU if hardware.platform == "cpu" else ON_ACCELERATOR
        self._dtype = jnp.dtype(dtype)
        # Without what earlier checks found, so that a kernel which failed then is tried again.
        self._best = choose_backend(
            hardware.platform, hardware.generation, architecture, self._dtype, hardware.coherent_link
        )
        self._build = build_of(self._best, self._dtype)

    @property
    def backend(self) -> Backend:
        """As a later run will have it."""
        return self.findings.apply(self._best, self._dtype)

    def kernels(self) -> Iterator[KernelResult]:
        """What it finds is saved at once. The model's earlier failures are cleared only when it has finished."""
        architecture, sizes = self.architecture, self.sizes
        suite = functools.partial(kernel_cases, architecture, self._dtype, self._best, sizes.tokens, sizes.expert_bytes)
        for result in self._attempt(suite):
            if result.link_bytes and result.ok and result.seconds:
                self._note(Findings(link_bytes_per_s=result.link_bytes / result.seconds))
            yield result
        if architecture.moe:
            yield from self._choose_plans()
            fewer = fitting_experts(architecture, self._dtype, sizes.expert_bytes / 2)
            yield from self._attempt(functools.partial(pager_cases, fewer, self.backend, architecture.moe.biased))
        self.findings.save(self.hardware.device_kind, rechecked=(self.model, self._build))

    def peers(self) -> Iterator[list[KernelTiming]]:
        """Raises `ChildError` if one of them takes the process down."""
        architecture, sizes = self.architecture, self.sizes
        if self.hardware.platform == "cpu" and architecture.moe:  # There XLA multiplies every row by every expert.
            architecture = fitting_experts(architecture, self._dtype, sizes.expert_bytes)
        rig = FirstDevice(self._dtype, self.backend)
        return on_device(time_beside_peers, rig, self.model, architecture, sizes.contest, sizes.context)

    def _choose_plans(self) -> Iterator[KernelResult]:
        backend, layers = self.backend, (expert_layer(self.architecture, tokens) for tokens in self.sizes.buckets)
        ranked = {layer: rank_plans(layer, self._dtype, backend)[:_PLANS_TRIED] for layer in layers}
        ranked = {layer: plans for layer, plans in ranked.items() if len(plans) > 1}
        formats = _served_formats(self.architecture, self._dtype, backend)
        tried = [(layer.tokens, plan, x) for layer, plans in ranked.items() for plan in plans for x in formats]
        results = self._attempt(functools.partial(_plan_cases, self.architecture, tried, backend))
        for layer, plans in ranked.items():
            seconds: dict[Plan, float] = {}
            for plan in plans:
                yield from (own := list(itertools.islice(results, len(formats))))
                if len(times := [max(x.seconds, _LEAST_SECONDS) for x in own if x.ok and x.seconds]) == len(formats):
                    seconds[plan] = sum(times) * (1 if plan == plans[0] else _LEAST_GAIN)
            if seconds:
                self._note(Findings(plans=((layer, min(seconds, key=seconds.__getitem__)),)))
        if ranked:
            yield from results  # Lets the child end.

    def _attempt(self, suite: Suite) -> Iterator[KernelResult]:
        for result in attempt_all(suite, self.model, FirstDevice(self._dtype, self.backend), "measured"):
            if result.at_fault:
                self._note(Findings((Failure(result.name, self.model, self._build),)))
            yield result

    def _note(self, found: Findings) -> None:
        self.findings = self.findings.joined(found)
        found.save(self.hardware.device_kind)


def _served_formats(architecture: Architecture, dtype: np.dtype, backend: Backend) -> list[str | None]:
    """Resident experts are plain and paged ones packed. Both must take the same plan, or their bits could differ."""
    assert architecture.moe is not None
    packs = not packing.unsupported(architecture.moe.width, architecture.hidden, dtype, backend)
    return [None, PACKED] if packs and packing.fuses(backend) else [None]


def _plan_cases(
    architecture: Architecture, tried: Sequence[tuple[int, Plan, str | None]], backend: Backend
) -> Iterator[Case]:
    return (routed_case(architecture, tokens, plan, backend, stored) for tokens, plan, stored in tried)
