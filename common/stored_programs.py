"""Compiled programs on disk, found without tracing. JAX's own cache is keyed by the traced program."""

import contextlib
import hashlib
import os
import pickle
import platform
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
from jax.experimental import serialize_executable

from . import checksums
from .files import write_whole
from .places import is_url

_VERSION = 3


def stored_program(description: Any, devices: list[Any], compile: Callable[[str], jax.stages.Compiled]) -> Callable:
    """`compile(suffix)`, which must add the suffix to its program's name.

    The `repr` of `description` must hold all that tracing reads, our source included, but for JAX and its settings. A
    file that is damaged or cannot be written only costs the time to trace.
    """
    folder = jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]
    # Several processes tune a GPU's program together, so none may skip compiling it.
    if not folder or is_url(folder) or jax.process_count() > 1:
        return compile("")
    key = repr((_VERSION, _environment(devices), description))
    path = Path(folder, "steps", hashlib.sha256(key.encode()).hexdigest())
    if loaded := _load(path, devices):
        return loaded
    # A program that comes from JAX's cache is serialised without its machine code. A new name is never found there.
    compiled = compile(f"_{uuid.uuid4().hex}")
    with contextlib.suppress(OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        program, in_tree, out_tree = serialize_executable.serialize(compiled)
        write_whole(path, checksums.sealed(pickle.dumps((program, in_tree.num_leaves, out_tree))))
    # A CPU's program keeps much of its compiler's memory, which counts against the budget. One from a file has none.
    return (devices[0].platform == "cpu" and _load(path, devices)) or compiled


def _load(path: Path, devices: list[Any]) -> Callable | None:
    with contextlib.suppress(Exception):  # Unpickling and XLA raise many types.
        program, inputs, out_tree = pickle.loads(checksums.unsealed(path.read_bytes()))
        flat = jax.tree.structure(((0,) * inputs, {}))  # The decoder's own structure does not pickle.
        loaded = serialize_executable.deserialize_and_load(program, flat, out_tree, devices[0].client, devices)
        return lambda *given: loaded(*jax.tree.leaves(given))


def _environment(devices: list[Any]) -> tuple:
    versions = jax.__version__, jaxlib.version.__version__, platform.python_version()
    settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")
    hardware = [(device.id, device.device_kind) for device in devices], devices[0].client.platform_version
    return versions, settings, hardware, platform.platform()
