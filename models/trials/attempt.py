"""One case against its reference, in this process."""

import dataclasses
import math
import re
import statistics
import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels.backend import COMPILER_OPTIONS
from ...kernels.numerics import from_storage
from ..machine.device import out_of_memory
from .arrays import Case, Rig, describe, draw
from .pager import PagerCase, run_pager

# A case is only compiled, or also run and compared, or timed as well.
type Basis = Literal["compiled", "compared", "measured"]

_TOLERANCE = {"bfloat16": 2**-5, "float32": 1e-4}  # Of the largest difference, against the largest value.
_ROUNDS = 5
_ROUND_S = 0.01
_MOST_CALLS = 32  # In a round.


@dataclasses.dataclass(frozen=True)
class KernelResult:
    name: str
    model: str
    shape: str
    backend: str
    basis: str
    ok: bool = False
    custom_calls: tuple[str, ...] = ()
    error: str | None = None
    relative_error: float | None = None
    seconds: float | None = None  # The median of a call.
    link_bytes: int = 0  # That a call copies from the host.

    @property
    def at_fault(self) -> bool:
        """Running out of memory is no fault of the kernel's."""
        return not self.ok and not out_of_memory(self.error)


def untried(case: Case | PagerCase, model: str, rig: Rig, basis: Basis) -> KernelResult:
    return KernelResult(case.name, model, case.shape, str(rig.backend), basis)


def attempt(case: Case | PagerCase, model: str, rig: Rig, basis: Basis, drawn: Any = None) -> KernelResult:
    """`drawn` is as in `draw`."""
    result = untried(case, model, rig, basis)
    try:
        if isinstance(case, PagerCase):
            return _judge(result, *run_pager(case, rig), 0)
        jitted = jax.jit(case.kernel, donate_argnums=case.donated, compiler_options=COMPILER_OPTIONS)
        kernel = jitted.lower(*describe(case.arguments, rig)).compile()
        result = dataclasses.replace(result, custom_calls=custom_calls(kernel), link_bytes=case.link_bytes)
        if basis == "compiled":
            return dataclasses.replace(result, ok=True)
        difference, seconds = _measure(case, kernel, list(draw(case.arguments, rig, drawn)), basis == "measured")
    except Exception as error:  # Compilers and drivers refuse in many ways, and the other kernels are still wanted.
        return dataclasses.replace(result, error=f"{type(error).__name__}: {str(error)[:1000]}")
    return _judge(result, difference, seconds, 0 if case.exact else _TOLERANCE[rig.dtype.name])


def custom_calls(compiled: jax.stages.Compiled) -> tuple[str, ...]:
    """The targets of a program's custom calls, then the names of our kernels among them."""
    lines = [line for line in (compiled.as_text() or "").splitlines() if "custom_call_target=" in line]
    patterns = r'custom_call_target="([^"]+)"', r"pagedmoe_[a-z_]*[a-z]"
    return tuple(dict.fromkeys(found for pattern in patterns for line in lines for found in re.findall(pattern, line)))


def seconds_per_call(call: Callable[[], Any]) -> float:
    """The median of a few rounds. A round starts short calls back to back, so that it times them and not the wait."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / calls

    run(1)
    calls = min(int(_ROUND_S / run(1)) + 1, _MOST_CALLS)
    return statistics.median(run(calls) for _ in range(_ROUNDS))


def _judge(result: KernelResult, difference: float, seconds: float | None, tolerance: float) -> KernelResult:
    ok, measure = difference <= tolerance, "of the largest value" if tolerance else "of its values"
    error = None if ok else f"it differs from its reference by {difference:.2g} {measure}"
    finite = difference if math.isfinite(difference) else None
    return dataclasses.replace(result, ok=ok, error=error, relative_error=finite, seconds=seconds)


def _measure(case: Case, kernel: jax.stages.Compiled, arguments: list[Any], timed: bool) -> tuple[float, float | None]:
    def call() -> Any:
        actual = kernel(*arguments)
        for index in case.donated:
            arguments[index] = actual
        return actual

    expected = jax.block_until_ready(jax.jit(case.reference, compiler_options=COMPILER_OPTIONS)(*arguments))
    differences = jax.tree.leaves(jax.tree.map(_share_changed if case.exact else _relative_error, call(), expected))
    return float(np.max(differences)), seconds_per_call(call) if timed else None


@jax.jit
def _relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = (from_storage(x).astype(jnp.float32) for x in (actual, expected))
    return jnp.where(jnp.isfinite(actual).all(), jnp.abs(actual - expected).max() / jnp.abs(expected).max(), jnp.inf)


@jax.jit
def _share_changed(actual: jax.Array, expected: jax.Array) -> jax.Array:
    bits = jnp.dtype(f"uint{8 * actual.dtype.itemsize}")
    return (actual.view(bits) != expected.view(bits)).mean()
