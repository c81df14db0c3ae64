"""Compiled programs on disk, found without tracing. JAX's own cache is keyed by the traced program.

This key must therefore hold all that tracing reads: our source, the libraries, their settings and the engine's sizes.
"""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import platform
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib.version
from jax.experimental import serialize_executable

from ... import kernels, models, paging
from ...common import checksums
from ...common.files import write_whole
from ...kernels.native.library import cpu_features
from ...models.parallel import processes
from .programs import Programs

_VERSION = 2


def cached_program(programs: Programs, compile: Callable[..., jax.stages.Compiled], *arguments: Any) -> Callable:
    """`compile(programs, *arguments)`. A file that is damaged or cannot be written only costs the time to trace."""
    folder = jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in folder or not _is_described(programs):
        return compile(programs, *arguments)
    devices = list(programs.model.memories.mesh.devices.flat)
    key = repr((_VERSION, _environment(devices), _description(programs), compile.__name__, arguments))
    path = Path(folder, "steps", hashlib.sha256(key.encode()).hexdigest())
    with contextlib.suppress(Exception):  # Unpickling and XLA raise many types.
        program, inputs, out_tree = pickle.loads(checksums.unsealed(path.read_bytes()))
        flat = jax.tree.structure(((0,) * inputs, {}))  # The decoder's own structure does not pickle.
        loaded = serialize_executable.deserialize_and_load(program, flat, out_tree, devices[0].client, devices)
        return lambda *given: loaded(*jax.tree.leaves(given))
    # A program that comes from JAX's cache is serialised without its machine code. A new name is never found there.
    compiled = compile(dataclasses.replace(programs, suffix=f"_{uuid.uuid4().hex}"), *arguments)
    with contextlib.suppress(OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        program, in_tree, out_tree = serialize_executable.serialize(compiled)
        write_whole(path, checksums.sealed(pickle.dumps((program, in_tree.num_leaves, out_tree))))
    return compiled


def _is_described(programs: Programs) -> bool:
    """Whether the key covers the programs. It does not cover a user's policy, a routing script or a host's callback.

    Several processes tune a GPU's program together, so none may skip compiling it.
    """
    policy = getattr(programs.model.experts, "policy", None)
    ours = policy is None or type(policy).__module__.startswith(f"{paging.__name__}.")
    return ours and programs.script is None and not programs.model.deployment.calls_host and processes.count() == 1


def _description(programs: Programs) -> tuple:
    model, layout = programs.model, programs.model.layout
    arrays = jax.tree.leaves_with_path((model.decoder, model.experts, programs.bank))
    return (
        (layout.architecture, layout.shape, layout.placement, model.dtype, model.deployment.kv_dtype),
        (
            model.backend,
            model.backend.plans,
            model.deployment.format,
            model.plan,
            getattr(model.experts, "policy", None),
        ),
        (programs.limits, programs.valid_ids, programs.record_routing),
        [(jax.tree_util.keystr(path), array.shape, array.dtype) for path, array in arrays],
    )


def _environment(devices: list[Any]) -> tuple:
    versions = jax.__version__, jaxlib.version.__version__, flax.__version__, platform.python_version()
    settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")
    hardware = [(device.id, device.device_kind) for device in devices], devices[0].client.platform_version
    return _source_digest(), versions, settings, hardware, platform.platform(), sorted(cpu_features())


def _source_digest() -> str:
    return checksums.of_source(*kernels.__path__, *paging.__path__, *models.__path__, Path(__file__).parents[1])
