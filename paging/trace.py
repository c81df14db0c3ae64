"""Routing traces: what every step of a run asked of every layer. `docs/reference/policies.md` has the format."""

import dataclasses
import json
import mmap
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..common.errors import UserError

_FORMAT, _VERSION = "pagedmoe routing trace", 1
_LONGEST_HEADER = 2**16
_STEP_HEADER = struct.Struct("<4I")  # Layers, tokens, choices of a token, and 1 for a decode step.
_ID, _LOGIT = np.dtype("<u2"), np.dtype("<f4")


class Step(NamedTuple):
    expert_ids: np.ndarray  # [L, T, K]
    logits: np.ndarray  # [L, T, E]
    decoding: bool

    def needed(self) -> np.ndarray:
        """[L, E] whether any token chose the expert."""
        layers, _, experts = self.logits.shape
        needed = np.zeros((layers, experts), bool)
        np.put_along_axis(needed, self.expert_ids.reshape(layers, -1), True, 1)
        return needed


@dataclasses.dataclass(frozen=True)
class Trace:
    """It has at least one step. The steps' arrays are views of the file, which need not fit in memory."""

    model: str
    layers: int
    experts: int
    top_k: int
    steps: list[Step]

    def decode_uses(self) -> np.ndarray:
        """[L, E] how many decode steps needed each expert."""
        none = np.zeros((self.layers, self.experts), int)
        return sum((step.needed() for step in self.steps if step.decoding), none)


class TraceWriter:
    """Each step goes straight to the file, so a process that is killed loses at most the step it was writing."""

    def __init__(self, path: str | os.PathLike[str], model_name: str, experts: int) -> None:
        self._path, self._experts = path, experts
        header = {"format": _FORMAT, "version": _VERSION, "model": model_name, "experts": experts}
        try:
            self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _failure(path, error) from error
        self._write(f"{json.dumps(header)}\n".encode())

    @staticmethod
    def check(path: str | os.PathLike[str]) -> None:
        """Refuses a path that cannot be written, and leaves it as it is."""
        existed = os.path.lexists(path)
        try:
            open(path, "ab").close()
            if not existed:
                os.remove(path)
        except OSError as error:
            raise _failure(path, error) from error

    def add(self, expert_ids: np.ndarray, logits: np.ndarray, decoding: bool) -> None:
        """Appends a step's `expert_ids` [L, T, K] and `logits` [L, T, E], without its padding tokens."""
        if logits.shape != (*expert_ids.shape[:2], self._experts):
            raise ValueError(f"logits {logits.shape} do not fit ids {expert_ids.shape} of {self._experts} experts")
        if expert_ids.size:
            header = _STEP_HEADER.pack(*expert_ids.shape, bool(decoding))
            self._write(header + expert_ids.astype(_ID).tobytes() + logits.astype(_LOGIT).tobytes())

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise _failure(self._path, error) from error


def _failure(path: str | os.PathLike[str], error: OSError) -> UserError:
    return UserError(f"Cannot write the routing trace {path}: {error.strerror}")


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Leaves out a last step that was cut short."""
    try:
        with open(path, "rb") as file:
            model, experts = _read_header(file.readline(_LONGEST_HEADER), path)
            steps = list(_read_steps(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell(), experts))
    except OSError as error:
        raise UserError(f"Cannot read the routing trace {path}: {error.strerror}") from error
    if not steps:
        raise UserError(f"The routing trace {path} has no steps; record one with --routing_trace")
    layers, _, choices = steps[0].expert_ids.shape
    for index, (ids, _, _) in enumerate(steps):
        if ids.shape[::2] != (layers, choices) or not ids.size or ids.max() >= experts:
            raise UserError(f"The routing trace {path} is damaged at step {index}; record it again")
    return Trace(model, layers, experts, choices, steps)


def _read_header(line: bytes, path: str | os.PathLike[str]) -> tuple[str, int]:
    try:
        header = json.loads(line)
    except ValueError:
        header = None
    match header:
        case {"format": name, "version": version} if name == _FORMAT and version != _VERSION:
            raise UserError(f"{path} is a routing trace of version {version}, not {_VERSION}; upgrade pagedmoe")
        case {"format": name, "version": _, "model": str(model), "experts": int(count)} if (
            name == _FORMAT and count > 0
        ):
            return model, count
    raise UserError(f"{path} is not a routing trace; record one with --routing_trace")


def _read_steps(data: mmap.mmap, start: int, experts: int) -> Iterator[Step]:
    while (ids_start := start + _STEP_HEADER.size) <= len(data):
        layers, tokens, choices, decoding = _STEP_HEADER.unpack_from(data, start)
        logits_start = ids_start + layers * tokens * choices * _ID.itemsize
        start = logits_start + layers * tokens * experts * _LOGIT.itemsize
        if start > len(data):
            return
        ids = np.ndarray((layers, tokens, choices), _ID, data, ids_start)
        yield Step(ids, np.ndarray((layers, tokens, experts), _LOGIT, data, logits_start), bool(decoding))
