"""Runs the contest's entries on this device, to set ours beside the peers."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ...kernels.backend import COMPILER_OPTIONS
from ...models.architecture import Architecture
from ...models.trials.arrays import Rig, draw
from ...models.trials.attempt import seconds_per_call
from .contest import Entrant, jobs
from .peers import peer_entries


@dataclasses.dataclass(frozen=True)
class KernelTiming:
    """A maker's fastest tiling for a job."""

    model: str
    job: str
    tokens: int
    maker: str
    tiling: str
    seconds: float | None = None
    error: str | None = None  # If it could take the job with no tiling.


def time_beside_peers(
    rig: Rig, model: str, architecture: Architecture, sizes: Sequence[int], context: int
) -> Iterator[list[KernelTiming]]:
    """For each job, our time and then each peer's."""
    backend, drawn = rig.backend, {}

    def attempt(entry: Entrant) -> dict[str, Any]:
        try:
            arguments = draw(entry.arguments, rig, drawn)
            with jax.sharding.use_abstract_mesh(rig.memories.mesh.abstract_mesh):
                program = jax.jit(entry.function, compiler_options=COMPILER_OPTIONS).lower(*arguments).compile()
            return {"seconds": seconds_per_call(lambda: program(*arguments))}
        except Exception as error:  # A peer may refuse a shape in any way, and the others are still wanted.
            return {"error": f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200]}"}

    for tokens in sizes:
        for job in jobs(architecture, tokens, context):
            by_maker: dict[str, list[KernelTiming]] = {}
            for entry in (job.chosen(backend, rig.dtype), *peer_entries(job, backend)):
                timing = KernelTiming(model, str(job), tokens, entry.maker, entry.tiling, **attempt(entry))
                by_maker.setdefault(entry.maker, []).append(timing)
            yield [min(timings, key=lambda x: x.seconds or float("inf")) for timings in by_maker.values()]
