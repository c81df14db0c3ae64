"""Deployments for machines that are not here."""

import dataclasses

from pagedmoe.kernels.backend import Backend
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.machine.machine import Machine
from pagedmoe.models.model import describe
from pagedmoe.models.parallel.mesh import MeshShape


@dataclasses.dataclass(frozen=True)
class WithKernels(Machine):
    backend: Backend | None = None

    def kernels(self, architecture, dtype):
        return self.backend


def with_kernels(backend, machine=None, memory=2**50):
    """`machine`, or one with plenty of devices and host memory, whose best kernels are `backend`."""
    machine = machine or Machine("tpu", "", 2**10, 2**10, (memory,) * 2**10, 2**60)
    return WithKernels(**vars(machine), backend=backend)


def on_one_device(**options):
    return ModelOptions(mesh=str(MeshShape()), **options)


def described(platform, architecture, task):
    """To compile for the platform, under `with_compiler`. The host has no limit but the task's own."""
    deployment = plan(architecture, dataclasses.replace(platform.machine, free_host=2**60), task)
    return describe(deployment, platform.memories(deployment.mesh))
