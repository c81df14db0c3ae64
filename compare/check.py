"""Kernels against their references on this device, or through the compiler of a device that is not here."""

import dataclasses
import math
import re
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels import packing
from ..kernels.backend import COMPILER_OPTIONS
from ..kernels.numerics import from_storage
from ..models.architecture import Architecture
from ..models.loading import Target
from .compilers import CompilerError, with_compiler
from .kernel_cases import Case, Random, kernel_cases
from .platforms import Platform

_TOLERANCE = {"bfloat16": 2**-5, "float32": 1e-4}  # Of the largest difference, against the largest value.
_TIMED_RUNS = 5


@dataclasses.dataclass(frozen=True)
class KernelResult:
    name: str
    model: str
    shape: str
    backend: str
    basis: str  # `measured` or `compiled`.
    ok: bool = False
    custom_calls: tuple[str, ...] = ()
    error: str | None = None
    relative_error: float | None = None
    seconds: float | None = None  # The median of a call.


def custom_calls(compiled: jax.stages.Compiled) -> tuple[str, ...]:
    """The targets of a program's custom calls, then the names of our kernels among them."""
    lines = [line for line in (compiled.as_text() or "").splitlines() if "custom_call_target=" in line]
    patterns = r'custom_call_target="([^"]+)"', r"pagedmoe_[a-z_]*[a-z]"
    return tuple(dict.fromkeys(found for pattern in patterns for line in lines for found in re.findall(pattern, line)))


def check_here(model: str, architecture: Architecture, target: Target) -> Iterator[KernelResult]:
    """Runs each kernel, compares it with its reference and times it."""
    tokens, expert_bytes = (64, 2**27) if target.backend.platform == "cpu" else (1024, 2**30)
    for case in kernel_cases(architecture, target.dtype, target.backend, tokens, expert_bytes):
        yield _attempt(case, model, target, "measured")


def check_for(platform: Platform, model: str, architecture: Architecture, dtype: str) -> list[KernelResult]:
    """Compiles each kernel with the platform's own compiler."""
    try:
        return with_compiler(platform.kind, _compile_all, platform, model, architecture, dtype)
    except CompilerError as error:
        return [KernelResult("all", model, "", platform.kind, "compiled", error=str(error))]


def _compile_all(platform: Platform, model: str, architecture: Architecture, dtype: str) -> list[KernelResult]:
    target = platform.target(architecture, dtype)
    return [
        _attempt(case, model, target, "compiled") for case in kernel_cases(architecture, dtype, target.backend, 2048)
    ]


def _attempt(case: Case, model: str, target: Target, basis: str) -> KernelResult:
    result = KernelResult(case.name, model, case.shape, str(target.backend), basis)
    specs = jax.tree.map(lambda argument: _describe(argument, target), case.arguments)
    try:
        kernel = (
            jax.jit(case.kernel, donate_argnums=case.donated, compiler_options=COMPILER_OPTIONS).lower(*specs).compile()
        )
        result = dataclasses.replace(result, custom_calls=custom_calls(kernel))
        if basis == "compiled":
            return dataclasses.replace(result, ok=True)
        difference, seconds = _measure(case, kernel, target)
    except Exception as error:  # Compilers and drivers refuse in many ways, and the other kernels are still wanted.
        return dataclasses.replace(result, error=f"{type(error).__name__}: {str(error)[:1000]}")
    ok = difference <= (0 if case.exact else _TOLERANCE[target.dtype.name])
    measure = "of its values" if case.exact else "of the largest value"
    error = None if ok else f"it differs from its reference by {difference:.2g} {measure}"
    finite = difference if math.isfinite(difference) else None
    return dataclasses.replace(result, ok=ok, error=error, relative_error=finite, seconds=seconds)


def _measure(case: Case, kernel: jax.stages.Compiled, target: Target) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    arguments = list(jax.tree.map(lambda argument: _draw(argument, target, rng), case.arguments))
    expected = jax.block_until_ready(jax.jit(case.reference, compiler_options=COMPILER_OPTIONS)(*arguments))
    seconds, actual = [], None
    for _ in range(1 + _TIMED_RUNS):
        start = time.perf_counter()
        actual = jax.block_until_ready(kernel(*arguments))
        seconds.append(time.perf_counter() - start)
        for index in case.donated:
            arguments[index] = actual
    differences = jax.tree.leaves(jax.tree.map(_share_changed if case.exact else _relative_error, actual, expected))
    return float(np.max(differences)), statistics.median(seconds[1:])


@jax.jit
def _relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = (from_storage(x).astype(jnp.float32) for x in (actual, expected))
    return jnp.where(jnp.isfinite(actual).all(), jnp.abs(actual - expected).max() / jnp.abs(expected).max(), jnp.inf)


@jax.jit
def _share_changed(actual: jax.Array, expected: jax.Array) -> jax.Array:
    bits = jnp.dtype(f"uint{8 * actual.dtype.itemsize}")
    return (actual.view(bits) != expected.view(bits)).mean()


def _describe(argument: Any, target: Target) -> jax.ShapeDtypeStruct:
    if not isinstance(argument, Random):
        return jax.ShapeDtypeStruct(argument.shape, argument.dtype, sharding=target.memories.device)
    dtype = target.backend.storage_dtype(target.dtype) if argument.stored else target.dtype
    memory = target.memories.host if argument.on_host else target.memories.device
    if argument.packed:
        count, _, width, hidden = argument.shape
        return jax.ShapeDtypeStruct(
            (count, *packing.packed_shape(width, hidden)), packing.PACKED_DTYPE, sharding=memory
        )
    return jax.ShapeDtypeStruct(argument.shape, dtype, sharding=memory)


def _draw(argument: Any, target: Target, rng: np.random.Generator) -> jax.Array:
    spec = _describe(argument, target)
    if isinstance(argument, Random):  # Drawing billions of normals is slow, so a stock of prime length repeats.
        stock = (rng.standard_normal(1_000_003, np.float32) * argument.scale).astype(target.dtype)
        values = np.resize(stock, argument.shape)
        argument = np.array([packing.pack(expert) for expert in values]) if argument.packed else values.view(spec.dtype)
    return jax.device_put(argument, spec.sharding)
