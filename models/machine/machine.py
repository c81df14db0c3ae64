"""The devices and the memory that a model is planned for: this machine's, or those of one that is only described."""

import dataclasses
import itertools

import jax.numpy as jnp
from jax.typing import DTypeLike

from ...kernels.backend import Backend, Platform
from ...paging.budget import Limits
from ..architecture import Architecture
from ..parallel import processes
from .allocators import PINNED_MARGIN
from .backends import choose_backend
from .device import free_host_memory
from .findings import Findings
from .hardware import Hardware


@dataclasses.dataclass(frozen=True)
class Machine:
    """Of all of a job's processes."""

    platform: Platform
    generation: str  # As in `Hardware`.
    devices: int
    host_devices: int  # The most that share one host.
    usable: tuple[int, ...]  # At place n - 1, the bytes that each of the first n accelerators has free.
    free_host: int
    findings: Findings = dataclasses.field(default_factory=Findings)
    processes: int = 1
    has_disk: bool = True  # To page experts from.
    coherent_link: bool = False

    @classmethod
    def of(cls, own: Hardware) -> "Machine":
        """This one, given this process's devices."""
        everyone, free = zip(*processes.gather((own, free_host_memory())), strict=True)
        usable = tuple(itertools.accumulate((size for each in everyone for size in each.usable), min))
        devices, on_host = sum(each.devices for each in everyone), processes.host_devices(own.devices)
        findings = Findings.read(own.device_kind).shared()
        sizes, coherent = (devices, on_host, usable, min(free)), all(each.coherent_link for each in everyone)
        return cls(own.platform, own.generation, *sizes, findings, len(everyone), coherent_link=coherent)

    def kernels(self, architecture: Architecture, dtype: DTypeLike) -> Backend:
        """The best for one device's part of a model, whatever has been found of them."""
        return choose_backend(self.platform, self.generation, architecture, jnp.dtype(dtype), self.coherent_link)

    def budget(
        self,
        devices: int,
        device_memory: int | None,
        host_memory: int | None,
        resident: float | None,
        on_disk: bool = False,
    ) -> Limits:
        """The user's, within what is free. On a CPU, the limits of a "device" are those of its whole host."""
        on_host = min(devices, self.host_devices)

        def within(asked: int | None, free: int) -> int:
            return free if asked is None else min(asked, free)

        if self.platform == "cpu":
            device = self.free_host if device_memory is None else device_memory
            if device_memory is not None and host_memory is None and self.has_disk:
                host_memory = 0  # The one budget is then that of the whole process.
            combined = self.free_host // on_host
            return Limits(device, within(host_memory, self.free_host), resident, combined, on_disk)
        free = self.usable[devices - 1], max(self.free_host - on_host * PINNED_MARGIN, 0)
        return Limits(within(device_memory, free[0]), within(host_memory, free[1]), resident, None, on_disk, free)
