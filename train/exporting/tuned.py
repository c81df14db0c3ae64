"""Writes a checkpoint's shards again with the weights that a run has tuned, a matrix at a time."""

import collections
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...models.families.common import Family
from ...models.hf.tensor_files import FLOAT_TYPES, parse_header
from ...models.readers.stored import Stored
from ...models.weights.checkpoint import Checkpoint
from .merge import copied

_CODES = {dtype: code for code, dtype in FLOAT_TYPES.items()}


class Tensor(NamedTuple):
    """One of the base model's files, as the parameters that it is made of."""

    runs: list[list[Stored]]  # End to end. The values of those in one run alternate.
    turned: bool = False  # Each is transposed first.

    @property
    def dtype(self) -> np.dtype:
        return self.runs[0][0].read_plain(slice(1)).dtype

    def pieces(self) -> Iterator[bytes]:
        for run in self.runs:
            yield np.stack([part.read_plain().T if self.turned else part.read_plain() for part in run], -1).tobytes()


def tuned_tensors(base: Checkpoint, tuned: Checkpoint, family: Family) -> dict[str, Tensor]:
    """By their names in `base`. This undoes what `readers/safetensors.py` does."""
    tensors: dict[str, Tensor] = {}
    for key, stored in sorted(base.parameters.items(), key=lambda item: item[0][1]):
        tensors.setdefault(stored.name, Tensor([[]])).runs[0].append(tuned.parameters[key])
    if base.repeated_head:
        tensors[base.repeated_head.name] = Tensor([[tuned.parameters[None, "embedding"]]])
    for layer, experts in base.experts.items():
        for stored, own in zip(experts, tuned.experts[layer], strict=True):
            parts = collections.defaultdict(list)
            for matrix, values in zip(stored, own, strict=True):
                parts[matrix.name].append(values)
            for name, run in parts.items():
                runs = tensors.setdefault(name, Tensor([], family.alternating)).runs
                runs += [run] if family.alternating else [[part] for part in run]
    return tensors


class TunedShard:
    """A tuned tensor has the type that it was trained in, since rounding to a narrower one would lose updates.

    safetensors writes only whole files from memory, and one shard may be larger than that.
    """

    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        with path.open("rb") as file:
            self._old, self._start = parse_header(file), file.tell()
        header: dict[str, Any] = {"__metadata__": self._old.pop("__metadata__", None) or {"format": "pt"}}
        self._path, self._tensors, end = path, tensors, 0
        self._names: Sequence[str] = sorted(self._old, key=lambda name: self._old[name]["data_offsets"])
        for name in self._names:
            entry = header[name] = dict(self._old[name])
            size = entry["data_offsets"][1] - entry["data_offsets"][0]
            if name in tensors:
                dtype = tensors[name].dtype
                entry["dtype"], size = _CODES[dtype], math.prod(entry["shape"]) * dtype.itemsize
            entry["data_offsets"], end = [end, end + size], end + size
        text = json.dumps(header, separators=(",", ":")).encode()
        self._header = text + b" " * (-len(text) % 8)
        self.size = 8 + len(self._header) + end

    def __iter__(self) -> Iterator[bytes]:
        yield len(self._header).to_bytes(8, "little") + self._header
        with self._path.open("rb") as file:
            for name in self._names:
                first, end = self._old[name]["data_offsets"]
                file.seek(self._start + first)
                yield from self._tensors[name].pieces() if name in self._tensors else copied(file, self._start + end)
