"""Compiled steps on disk, found without tracing. JAX's own cache is keyed by the traced program.

This key must therefore hold all that tracing reads: our source, the libraries, their settings and the step's sizes.
"""

import contextlib
import hashlib
import os
import pickle
import platform
import uuid
from pathlib import Path

import flax
import jax
import jaxlib.version
from jax.experimental import serialize_executable

from ... import kernels, models, paging
from ...common import checksums
from ...common.files import write_whole
from ...kernels.native.library import cpu_features
from ..memory.paging_mode import Mode
from .programs import Programs

_VERSION = 1


def cached_step(programs: Programs, bucket: int, mode: Mode) -> jax.stages.Compiled:
    """`Programs.compile_step`. A file that is damaged or cannot be written only costs the time to trace."""
    folder = jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in folder or not _is_described(programs):
        return programs.compile_step(bucket, mode)
    model = programs.model
    arguments = model.decoder, model.experts, None, programs.state_spec, programs.blank_input(bucket)
    leaves, in_tree = jax.tree.flatten((arguments, {}))
    shapes = [(leaf.shape, leaf.dtype) for leaf in leaves]
    described = (
        model.layout.architecture,
        model.dtype,
        model.deployment.kv_dtype,
        model.backend,
        model.plan,
        getattr(model.experts, "policy", None),
    )
    step = programs.limits, programs.valid_ids, programs.record_routing, bucket, mode
    key = repr((_VERSION, _environment(), described, step, shapes))
    path = Path(folder, "steps", hashlib.sha256(key.encode()).hexdigest())
    devices = list(model.memories.device.device_set)
    with contextlib.suppress(Exception):  # Unpickling and XLA raise many types.
        program, out_tree = pickle.loads(checksums.unsealed(path.read_bytes()))
        return serialize_executable.deserialize_and_load(program, in_tree, out_tree, devices[0].client, devices)
    # A program that comes from JAX's cache is serialised without its machine code. A new name is never found there.
    compiled = programs.compile_step(bucket, mode, name=f"step_{uuid.uuid4().hex}")
    program, _, out_tree = serialize_executable.serialize(compiled)
    with contextlib.suppress(OSError):
        write_whole(path, checksums.sealed(pickle.dumps((program, out_tree))))
    return compiled


def _is_described(programs: Programs) -> bool:
    """Whether the key covers the step. It does not cover a user's policy, adapters or an accelerator's tuning."""
    model = programs.model
    policy = getattr(model.experts, "policy", None)
    return (
        model.backend.platform == "cpu"
        and jax.device_count() == 1
        and programs.bank is None
        and (policy is None or type(policy).__module__.startswith(f"{paging.__name__}."))
    )


def _environment() -> tuple:
    versions = jax.__version__, jaxlib.version.__version__, flax.__version__, platform.python_version()
    settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
    return _source_digest(), versions, settings, platform.platform(), sorted(cpu_features())


def _source_digest() -> str:
    return checksums.of_source(*kernels.__path__, *paging.__path__, *models.__path__, Path(__file__).parents[1])
