"""Adds an adapter to a checkpoint's shards as they stream past. One shard may be larger than the host's memory."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ...common.errors import UserError
from ...models.families.common import Family
from ...models.hf.tensor_files import FLOAT_TYPES, parse_header
from ...models.lora.adapter import EXPERTS_GATE_UP, Adapter, Factors
from ...models.lora.peft_experts import alternated
from ...models.lora.peft_names import EXPERT_TARGETS
from ...models.weights.checkpoint import Checkpoint

_PIECE_BYTES = 16 * 2**20


class Delta(NamedTuple):
    """To one matrix [outputs, inputs], which is a tensor or a run of its elements."""

    start: int  # The first of those elements.
    factors: Factors


def plan_merge(adapter: Adapter, checkpoint: Checkpoint, family: Family) -> dict[str, list[Delta]]:
    """By tensor name."""
    updates: dict[str, list[Delta]] = collections.defaultdict(list)
    for (layer, target), (a, b, scale) in adapter.factors.items():
        if target not in EXPERT_TARGETS:
            updates[checkpoint.parameters[layer, f"{target}.weight"].name].append(Delta(0, Factors(a, b, scale)))
            continue
        for expert, (gate, up, down) in enumerate(checkpoint.experts[layer]):
            parts = (gate, up) if target == EXPERTS_GATE_UP else (down,)
            if family.alternating:  # The stored matrix is the transpose, and so is its change.
                outputs = alternated(b[expert]) if target == EXPERTS_GATE_UP else b[expert]
                start = expert * a.shape[-1] * b.shape[-1]
                updates[parts[0].name].append(Delta(start, Factors(outputs, a[expert], scale)))
                continue
            for part, outputs in zip(parts, np.split(b[expert], len(parts), axis=1), strict=True):
                updates[part.name].append(Delta(part.first * part.shape[1], Factors(a[expert], outputs, scale)))
    return dict(updates)


def merged_shard(path: Path, updates: Mapping[str, Sequence[Delta]]) -> Iterator[bytes]:
    """The new file, in pieces. Its header, and every byte outside an adapted matrix, are the old one's.

    safetensors writes only whole files from memory, and does not tell where a tensor lies, so the header is read here.
    """
    with path.open("rb") as file:
        header = parse_header(file)
        data_start, places = file.tell(), []
        for name in header.keys() & updates.keys():
            dtype, offset = FLOAT_TYPES[header[name]["dtype"]], data_start + header[name]["data_offsets"][0]
            places += [(offset + start * dtype.itemsize, name, dtype, factors) for start, factors in updates[name]]
        file.seek(0)
        for offset, name, dtype, factors in sorted(places, key=lambda place: place[0]):
            yield from copied(file, offset)
            yield from _updated(file, name, dtype, factors)
        yield from copied(file, path.stat().st_size)


def copied(file: BinaryIO, end: int) -> Iterator[bytes]:
    """From where the file stands, in pieces. A table of n-grams may be larger than memory."""
    while piece := file.read(min(_PIECE_BYTES, end - file.tell())):
        yield piece


def _updated(file: BinaryIO, name: str, dtype: np.dtype, factors: Factors) -> Iterator[bytes]:
    """The sum is in float32, and is rounded once."""
    inputs, outputs = factors.a.shape[1], factors.b.shape[1]
    rows = max(1, _PIECE_BYTES // (4 * inputs))
    for first in range(0, outputs, rows):
        delta = np.float32(factors.scale) * (factors.b[:, first : first + rows].T @ factors.a)
        old = np.frombuffer(file.read(delta.size * dtype.itemsize), dtype).reshape(delta.shape)
        with np.errstate(over="ignore"):
            new = (old.astype(np.float32) + delta).astype(dtype)
        if not np.isfinite(new).all():
            raise UserError(f"The merged {name} is not finite in {dtype}; use the adapter without merging it")
        yield new.tobytes()
