"""How many devices lie along each of the four axes, which meshes a model can use, and which to prefer."""

import dataclasses
import difflib
import itertools
import math
import re
from collections.abc import Callable, Sequence

from ...common.errors import UserError
from ..architecture import Architecture

AXES = ("data", "fsdp", "expert", "tensor")

_MOST_OFFERED = 4


@dataclasses.dataclass(frozen=True)
class MeshShape:
    data: int = 1
    fsdp: int = 1
    expert: int = 1
    tensor: int = 1

    @classmethod
    def parse(cls, text: str) -> "MeshShape":
        """From `data=2,expert=2,tensor=2`. An axis that is left out has one device."""
        sizes: dict[str, int] = {}
        for item in text.split(","):
            axis, _, size = (part.strip() for part in item.partition("="))
            if axis not in AXES:
                close = "".join(f"did you mean {name}? " for name in difflib.get_close_matches(axis.lower(), AXES, 1))
                raise UserError(
                    f"--mesh={text} names no axis in {item.strip()!r}; {close}The axes are {', '.join(AXES)}, "
                    "as in --mesh=expert=4,tensor=2"
                )
            if axis in sizes:
                raise UserError(f"--mesh={text} names {axis} twice; give each axis once")
            if not re.fullmatch("[0-9]{1,9}", size) or int(size) < 1:
                raise UserError(f"--mesh={text} gives {axis} no size; use a whole number from 1, as in {axis}=2")
            sizes[axis] = int(size)
        return cls(**sizes)

    def __str__(self) -> str:
        return ",".join(f"{axis}={getattr(self, axis)}" for axis in AXES if getattr(self, axis) > 1) or "data=1"

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    @property
    def devices(self) -> int:
        return self.size(AXES)

    @property
    def ranks(self) -> int:
        """Groups of devices that each have sequences of their own."""
        return self.devices // self.tensor


def why_unworkable(mesh: MeshShape, architecture: Architecture) -> str | None:
    experts = architecture.moe.experts if architecture.moe else 0
    if mesh.expert > max(experts, 1):
        return f"expert={mesh.expert}, but the model has {experts or 'no'} experts"
    return next(filter(None, (mixer.why_indivisible(mesh.tensor) for mixer in architecture.mixers)), None)


def workable_meshes(
    architecture: Architecture,
    devices: int,
    host_devices: int | None = None,
    sequences: int | None = None,
    training: bool = False,
) -> list[MeshShape]:
    """Those of exactly `devices`, best first. `sequences` is the training batch, or the most answers at once.

    The best keeps `tensor`, whose sums hold up every layer, within a host; leaves no rank without a sequence; and
    copies the fewest weights. `fsdp` moves all weights in every pass, which only a training step's arithmetic hides.
    """
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    meshes = [
        MeshShape(devices // math.prod(sizes), *sizes)
        for sizes in itertools.product(divisors, repeat=3)
        if devices % math.prod(sizes) == 0
    ]

    def preference(mesh: MeshShape) -> tuple[int, ...]:
        idle = 0 if sequences is None else -sequences % mesh.ranks if training else max(mesh.ranks - sequences, 0)
        spans_hosts = (host_devices or devices) % mesh.tensor != 0
        return spans_hosts, idle, 1 if training else mesh.fsdp, -mesh.expert, -mesh.tensor, mesh.data

    return sorted((mesh for mesh in meshes if why_unworkable(mesh, architecture) is None), key=preference)


def check_mesh(mesh: MeshShape, architecture: Architecture, devices: int, processes: int = 1) -> None:
    """Refuses a mesh that cannot work on `devices`. One process may leave some of them unused."""
    reason = why_unworkable(mesh, architecture)
    if mesh.devices > devices or (processes > 1 and mesh.devices < devices):
        owners = f"the {processes} processes have" if processes > 1 else "this machine has"
        reason = f"it takes {mesh.devices} device(s), but {owners} {devices}"
    if reason:
        offered = " or ".join(f"--mesh={other}" for other in workable_meshes(architecture, devices)[:_MOST_OFFERED])
        raise UserError(f"--mesh={mesh} cannot work: {reason}; use {offered}")


def plan_on_best_mesh[P](
    asked: MeshShape | None,
    workable: Sequence[MeshShape],
    plan: Callable[[MeshShape], P],
    is_last_resort: Callable[[P], bool] = lambda _: False,
) -> P:
    """On the mesh `asked` for, or else on the first of `workable` for which `plan` raises no `UserError`."""
    errors, last_resorts = [], []
    for mesh in (tried := [asked] if asked else workable):
        try:
            planned = plan(mesh)
        except UserError as error:
            errors.append(error)
            continue
        if not is_last_resort(planned):
            return planned
        last_resorts.append(planned)
    if last_resorts:
        return last_resorts[0]
    fitting = (f"--mesh={mesh}" for mesh in workable if mesh not in tried and _succeeds(plan, mesh))
    others = " or ".join(itertools.islice(fitting, _MOST_OFFERED))
    where = f"With --mesh={tried[0]}, on each device: " if tried[0].devices > 1 else ""
    offered = f"; it fits with {others}" if others else ""
    raise type(errors[0])(f"{where}{errors[0]}{offered}") from errors[0]


def _succeeds(plan: Callable[[MeshShape], object], mesh: MeshShape) -> bool:
    try:
        plan(mesh)
    except UserError:
        return False
    return True
