"""Lets a step that calls the host be compiled for a device that is not here. JAX has no public way to."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src import compiler

from ..models.deployment import Deployment


@contextlib.contextmanager
def absent_callbacks(deployment: Deployment) -> Iterator[None]:
    """That device has no client to lower a callback for, and its compiler takes only the calls to them."""
    compile_and_load = compiler.backend_compile_and_load

    def without_callbacks(backend: Any, module: Any, devices: Any, options: Any, host_callbacks: Any) -> Any:
        return compile_and_load(backend, module, devices, options, [])

    def client(_: Any, optional: bool = False) -> Any:
        """A TPU's kernels ask whether there is one."""
        return None if optional else jax.devices("cpu")[0].client

    with contextlib.ExitStack() as patches:
        if deployment.calls_host and deployment.backend.platform != "cpu":
            patches.enter_context(mock.patch.object(compiler, "backend_compile_and_load", without_callbacks))
            patches.enter_context(mock.patch("jax._src.interpreters.mlir.ModuleContext.get_backend", client))
        yield
