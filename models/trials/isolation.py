"""Runs cases in child processes. A fault spoils a GPU for the whole of its process, and a deadlock never returns."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ...common.child import ChildError, iterate_in_child
from ...kernels.backend import Backend
from ...paging.pools.buffers import Memories
from ..machine import hardware
from ..machine.backends import load_kernels
from ..machine.device import configure_jax
from ..parallel import processes
from .arrays import Case
from .attempt import Basis, KernelResult, attempt, untried
from .pager import PagerCase

# It must pickle, and give the same cases in the same order each time.
type Suite = Callable[[], Iterable[Case | PagerCase]]

CASE_SECONDS = 300  # To compile a kernel and its reference, and to run them.

# A child on one host of a TPU slice would otherwise wait for children on all the others.
_ONE_CHIP = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "0"}
_ONE_CHIP |= {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}


@dataclasses.dataclass(frozen=True)
class FirstDevice:
    """The `Rig` of whichever process uses it."""

    dtype: np.dtype
    backend: Backend

    @property
    def memories(self) -> Memories:
        return Memories.of(jax.local_devices()[0])


def on_device[R](function: Callable[..., Iterable[R]], rig: FirstDevice, *arguments: Any) -> Iterator[R]:
    """The items of `function(rig, *arguments)` from a child, which raises `ChildError` if it dies or hangs.

    A TPU that this process holds can have no child, so there the function runs here.
    """
    if rig.backend.platform == "tpu" and hardware.is_open():
        return iter(function(rig, *arguments))
    environment = hardware.child_environment() | (_ONE_CHIP if processes.count() > 1 else {})
    return iterate_in_child(_prepared, function, rig, *arguments, time_limit=CASE_SECONDS, environment=environment)


def attempt_all(suite: Suite, model: str, rig: FirstDevice, basis: Basis) -> Iterator[KernelResult]:
    """A result for every case, whatever happens in it. Raises `ChildError` only if a child fails between two cases."""
    done, finished = 0, False
    while not finished:
        begun = None
        try:
            for result in on_device(_attempt_from, rig, suite, done, model, basis):
                finished = result is None
                if begun is None:
                    begun = result
                elif result is not None:
                    begun, done = None, done + 1
                    yield result
        except ChildError as error:
            if begun is None:
                raise
            done += 1
            yield dataclasses.replace(begun, error=str(error))


def _prepared[R](function: Callable[..., Iterable[R]], rig: FirstDevice, *arguments: Any) -> Iterable[R]:
    configure_jax()
    if (platform := jax.default_backend()) != rig.backend.platform:
        raise RuntimeError(f"a child process found a {platform} instead of the {rig.backend.platform}")
    load_kernels(rig.backend)
    return function(rig, *arguments)


def _attempt_from(
    rig: FirstDevice, suite: Suite, first: int, model: str, basis: Basis
) -> Iterator[KernelResult | None]:
    """Each case before and after its attempt, and then None. It stops early if the device may have been spoilt."""
    drawn: dict = {}
    for case in itertools.islice(suite(), first, None):
        yield untried(case, model, rig, basis)
        shares_arrays = case.name in ("routed_ffn", "expert_ffn")  # Plans are timed one after another on whole layers.
        yield (result := attempt(case, model, rig, basis, drawn if shares_arrays else None))
        if not result.ok:
            return
    yield None
