"""Describes the engine's programs, so that a second start finds them on disk without tracing."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax

from ... import kernels, models, paging
from ...common import checksums
from ...common.stored_programs import stored_program
from ...kernels.native import host_call, library
from ...models.model import Model
from .programs import Programs


def cached_program(programs: Programs, compile: Callable[..., jax.stages.Compiled], *arguments: Any) -> Callable:
    """`compile(programs, *arguments)`."""
    if not _is_described(programs):
        return compile(programs, *arguments)
    code = _source_digest(), flax.__version__, sorted(library.cpu_features())
    return stored_program(
        (code, _description(programs), compile.__name__, arguments),
        list(programs.model.memories.mesh.devices.flat),
        lambda suffix: compile(dataclasses.replace(programs, suffix=suffix), *arguments),
    )


def _is_described(programs: Programs) -> bool:
    """No description covers a user's policy, a routing script or one of JAX's callbacks."""
    policy = getattr(programs.model.experts, "policy", None)
    ours = policy is None or type(policy).__module__.startswith(f"{paging.__name__}.")
    return ours and programs.script is None and not _has_callbacks(programs.model)


def _has_callbacks(model: Model) -> bool:
    """On a CPU with the native library, a step reads from disk without any."""
    if model.backend.platform != "cpu" or library.loaded() is None:
        return model.deployment.calls_host
    return model.backend.miss_copy == "host" and not model.disk_pool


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
        [host_call.number(owner) for owner in model.on_host],
        [(jax.tree_util.keystr(path), array.shape, array.dtype) for path, array in arrays],
    )


def _source_digest() -> str:
    return checksums.of_source(*kernels.__path__, *paging.__path__, *models.__path__, Path(__file__).parents[1])
