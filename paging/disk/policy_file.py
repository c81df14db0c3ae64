"""A policy's state in the cache folder, so that a run begins with what the one before had learnt to be popular."""

import contextlib
from typing import Any

import jax
import safetensors.numpy

from ...common import checksums
from ...common.cache import cache_folder
from ...common.files import write_whole
from ..policies.base import Policy


class PolicyFile:
    """One for each policy and `owner`: a model and how its experts lie on the devices, as JSON values.

    It decides only which experts keep their slots, so a run can do without it.
    """

    def __init__(self, owner: object, policy: Policy, layers: int, experts: int) -> None:
        parts, self._tree = jax.tree.flatten(jax.device_get(policy.init(layers, experts)))
        key = [owner, type(policy).__module__, type(policy).__qualname__, *map(checksums.of_array, parts)]
        self._path = cache_folder() / "policies" / checksums.of_json(key)

    def read(self) -> Any:
        """None if there is none, or if it is damaged."""
        with contextlib.suppress(OSError, ValueError):
            parts = safetensors.numpy.load(checksums.unsealed(self._path.read_bytes()))
            return self._tree.unflatten(parts[str(index)] for index in range(len(parts)))
        return None

    def write(self, state: Any) -> None:
        """`state` is on the host."""
        parts = {str(index): part for index, part in enumerate(jax.tree.leaves(state))}
        with contextlib.suppress(OSError):
            write_whole(self._path, checksums.sealed(safetensors.numpy.save(parts)))
