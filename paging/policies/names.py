"""From the value of `--paging_policy` to a policy that is known to fit the model."""

import importlib
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp

from ...common.errors import UserError
from .base import Policy, Usage
from .lru import LeastRecentlyUsed
from .static import Static
from .successors import Successors

DEFAULT_POLICY = "successors"
_BUILT_IN = {DEFAULT_POLICY: Successors, "lru": LeastRecentlyUsed, "static": Static}
POLICY_FORMS = f"{', '.join(_BUILT_IN)}, static:TRACE or module:Class"


def load_policy(name: str, layers: int, experts: int, top_k: int, untraced: int = 0) -> Policy:
    """A policy that is not built in is tried on shapes, so that a mistake in it shows before a model loads.

    `untraced` is as in `Static`.
    """
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    prefix, _, rest = name.partition(":")
    if not prefix or not rest:
        raise UserError(f"There is no --paging_policy={name}; use {POLICY_FORMS}")
    try:
        policy = Static.profiled(rest, untraced) if prefix == "static" else _construct(prefix, rest)
        if layers:
            _check(policy, layers, experts, top_k)
    except UserError as error:
        raise UserError(f"--paging_policy={name}: {error}") from error
    except Exception as error:  # A researcher's code may raise anything.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"--paging_policy={name} raised {type(error).__name__}: {cause}") from error
    return policy


def _construct(module_name: str, class_name: str) -> Policy:
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(f"{error}; install it or put it in the current directory") from error
    finally:
        sys.path.remove(folder)
    if not hasattr(module, class_name):
        raise UserError(f"{module_name} has no class {class_name}")
    policy = getattr(module, class_name)()
    if absent := [method for method in ("init", "observe", "priority") if not hasattr(policy, method)]:
        raise UserError(f"{class_name} needs the methods init, observe and priority, but lacks {', '.join(absent)}")
    if type(policy).__hash__ is None:
        raise UserError(f"{class_name} must be hashable; declare it with @dataclass(frozen=True)")
    return policy


def _check(policy: Policy, layers: int, experts: int, top_k: int) -> None:
    hash(policy)
    spec: Any = jax.ShapeDtypeStruct
    whole = jax.eval_shape(lambda: policy.init(layers, experts))
    if any(part.shape[:1] != (layers,) for part in jax.tree.leaves(whole)):
        raise UserError(f"init must return arrays with a first axis of {layers} layers, not {_describe(whole)}")
    state = jax.tree.map(lambda part: spec(part.shape[1:], part.dtype), whole)
    for tokens in (1, 16):
        usage = Usage(spec((tokens, top_k), jnp.int32), spec((experts,), jnp.int32), spec((tokens, experts), "float32"))
        after = jax.eval_shape(policy.observe, state, usage)
        if _describe(after) != _describe(state):
            raise UserError(f"observe must return a state like its own, {_describe(state)}, not {_describe(after)}")
    priority = jax.eval_shape(policy.priority, state)
    if getattr(priority, "shape", None) != (experts,):
        raise UserError(f"priority must return one number for each of {experts} experts, not {_describe(priority)}")


def _describe(tree: Any) -> Any:
    return jax.tree.map(lambda part: f"{part.dtype}{list(part.shape)}", tree)
