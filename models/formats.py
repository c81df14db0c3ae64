"""The forms in which a model keeps its experts. A format answers every question that depends on the form.

A new one is a subclass of `Format`, with its layout and decoders under `kernels/`. `plan_on` chooses among them.
"""

import dataclasses
import logging
import math
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

import jax
import numpy as np

from ..kernels import expert_ffn, expert_train, packing
from ..kernels.backend import Backend
from ..kernels.formats import coded, quantised
from ..kernels.formats.coded.layout import Slot, slot_shape
from ..kernels.formats.coded.packing import pack
from ..kernels.formats.packed.encode import pack_into
from ..paging.budget import Demand
from ..paging.pools import StorageFormat
from ..paging.pools.coded import Coding
from ..paging.pools.packed import Packing, unpacked_at_once
from ..paging.pools.quantised import Dequantising
from .architecture import EXPERT_MATRICES
from .machine.backends import load_host_functions
from .machine.findings import CODED, QUANTISED
from .network.coded import lay_out_matrices
from .parallel.layout import Layout
from .weights.checkpoint import Checkpoint
from .weights.matrices import in_encoding
from .weights.quantising import Quantiser
from .weights.random import RandomWeights

type Place = tuple[int, int, slice]  # A layer, an expert, and a device's part of its width.

_log = logging.getLogger(__name__)


class ReadExpert(Protocol):
    def __call__(self, into: np.ndarray | None = None) -> np.ndarray:
        """One expert [3, F, H]: in `into`, or else in a new array of bfloat16."""
        ...


# Fills an expert's row of the pool, on any thread. It returns the expert as it was read if the format cannot hold it.
type Writer = Callable[[Place, ReadExpert, np.ndarray], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Format:
    """Experts as the checkpoint has them, in the model's type. `layout` and `backend` are always the model's."""

    @property
    def name(self) -> str | None:
        """As the cases of `check` have it."""
        return None

    def refusal(self, layout: Layout, dtype: np.dtype, backend: Backend) -> str | None:
        """A line for the user, if this model cannot take the format."""
        return None

    def kernels(self, layout: Layout, dtype: np.dtype, backend: Backend, under_lora: bool) -> Backend:
        """`backend`, with XLA in the place of a kernel that cannot take the format."""
        return backend

    def read_in_kernel(self, backend: Backend, under_lora: bool) -> bool:
        """If not, a few experts at a time are decoded into a buffer first."""
        return True

    def row(self, layout: Layout, dtype: np.dtype, backend: Backend) -> jax.ShapeDtypeStruct:
        """One expert, as the pool and the slots hold it."""
        return jax.ShapeDtypeStruct((3, *_sizes(layout)), backend.storage_dtype(dtype))

    def decoding(self, layout: Layout) -> StorageFormat | None:
        """What a step needs in order to compute with such rows."""
        return None

    def writer(self, weights: Checkpoint | RandomWeights, dtype: np.dtype, into_store: bool) -> Writer:
        def write(place: Place, read: ReadExpert, row: np.ndarray) -> None:
            read(row.view(dtype))

        return write

    def sized(self, demand: Demand, layout: Layout, dtype: np.dtype, backend: Backend, under_lora: bool) -> Demand:
        """`demand`, with its experts in this format."""
        if self.name is None:
            return demand
        row, plain = self.row(layout, dtype, backend), demand.unpacked_bytes or demand.expert_bytes
        buffer = 0 if self.read_in_kernel(backend, under_lora) else unpacked_at_once(demand.experts) * plain
        size = math.prod(row.shape) * row.dtype.itemsize
        return dataclasses.replace(demand, expert_bytes=size, unpacked_bytes=plain, scratch=demand.scratch + buffer)


@dataclasses.dataclass(frozen=True)
class PackedFormat(Format):
    """bfloat16 in about 12 bits a weight, with nothing lost."""

    @property
    def name(self) -> str:
        return "packed"

    def refusal(self, layout: Layout, dtype: np.dtype, backend: Backend) -> str | None:
        (width, hidden), whole = _sizes(layout), layout.architecture.moe
        reason = packing.unsupported(width, hidden, dtype, backend)
        if whole and width * layout.shape.tensor != whole.width:
            reason = f"tensor={layout.shape.tensor} pads them with zeros"
        return reason and f"These experts cannot be packed, as {reason}; leave out --pack_experts"

    def read_in_kernel(self, backend: Backend, under_lora: bool) -> bool:
        return packing.fuses(backend, under_lora)

    def row(self, layout: Layout, dtype: np.dtype, backend: Backend) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(packing.packed_shape(*_sizes(layout)), packing.PACKED_DTYPE)

    def decoding(self, layout: Layout) -> Packing:
        return Packing(None, None, *_sizes(layout))

    def writer(self, weights: Checkpoint | RandomWeights, dtype: np.dtype, into_store: bool) -> Writer:
        if reason := load_host_functions():
            _log.warning("NumPy packs the experts, several times more slowly, as %s", reason)

        def write(place: Place, read: ReadExpert, row: np.ndarray) -> np.ndarray | None:
            if pack_into((expert := read()).view(np.uint16), row):
                return None
            row[:] = 0
            return expert

        return write


@dataclasses.dataclass(frozen=True)
class QuantisedFormat(Format):
    """Integers with a scale for each group of weights, made as the model loads."""

    expert_dtype: str

    @property
    def name(self) -> str:
        return self.expert_dtype

    def refusal(self, layout: Layout, dtype: np.dtype, backend: Backend) -> str | None:
        if layout.local.moe is None:
            return "This model has no experts to quantise; leave out --expert_dtype"
        if layout.shape.tensor > 1 and layout.local.moe.width % quantised.GROUP:
            return (
                f"tensor={layout.shape.tensor} would cut through the groups of {quantised.GROUP} in which experts are "
                "quantised; use a --mesh without it, or leave out --expert_dtype"
            )
        return None

    def kernels(self, layout: Layout, dtype: np.dtype, backend: Backend, under_lora: bool) -> Backend:
        op = expert_train if under_lora else expert_ffn
        return _able(
            backend.lacking("tall"), op, QUANTISED, self.name, op.unsupported_quantised(*_sizes(layout), dtype, backend)
        )

    def row(self, layout: Layout, dtype: np.dtype, backend: Backend) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(quantised.quantised_shape(*_sizes(layout), self._bits), quantised.DTYPE)

    def decoding(self, layout: Layout) -> Dequantising:
        return Dequantising(_sizes(layout)[0], self._bits)

    def writer(self, weights: Checkpoint | RandomWeights, dtype: np.dtype, into_store: bool) -> Writer:
        quantiser = Quantiser(weights, self.expert_dtype, keeps=not into_store)
        return lambda place, read, row: quantiser.write(*place, read, row)

    @property
    def _bits(self) -> int:
        return quantised.BITS[self.expert_dtype]


@dataclasses.dataclass(frozen=True)
class CodedFormat(Format):
    """The encodings of a quantised checkpoint, or of `--weight_dtype`. Every row has room for the largest layer's."""

    layers: tuple[Slot, ...]

    @classmethod
    def of(cls, layout: Layout, dtype: np.dtype, backend: Backend) -> "CodedFormat | None":
        """None if the experts are plain."""
        architecture = layout.architecture
        keys = [[(layer, path) for path in EXPERT_MATRICES] for layer in architecture.expert_layers]
        if not any(key in architecture.encoding_of for layer in keys for key in layer):
            return None
        width, hidden = _sizes(layout)
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return cls(tuple(lay_out_matrices(architecture, layer, shapes, dtype, backend) for layer in keys))

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(matrix.encoding.name for slot in self.layers for matrix in slot))

    def refusal(self, layout: Layout, dtype: np.dtype, backend: Backend) -> str | None:
        if backend.unfused.expert_forms:
            return None
        return f"--kernels asks for expert_ffn=fused, but no such kernel takes {self.name} experts; leave it out"

    def kernels(self, layout: Layout, dtype: np.dtype, backend: Backend, under_lora: bool) -> Backend:
        op = expert_train if under_lora else expert_ffn
        reasons = (op.unsupported_coded(slot, dtype, backend) for slot in dict.fromkeys(self.layers))
        return _able(backend.unfused, op, CODED, self.name, next(filter(None, reasons), None))

    def row(self, layout: Layout, dtype: np.dtype, backend: Backend) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(slot_shape(self.layers), coded.DTYPE)

    def decoding(self, layout: Layout) -> Coding:
        return Coding(self.layers)

    def writer(self, weights: Checkpoint | RandomWeights, dtype: np.dtype, into_store: bool) -> Writer:
        slots = dict(zip(weights.architecture.expert_layers, self.layers, strict=True))

        def write(place: Place, read: ReadExpert, row: np.ndarray) -> None:
            layer, expert, width = place
            for path, matrix in zip(EXPERT_MATRICES, slots[layer], strict=True):
                is_down, words = path == EXPERT_MATRICES[-1], row[0, matrix.first_row : matrix.end_row]
                if width.start >= width.stop:
                    words[:] = 0
                    continue
                stored = weights.read_matrix((layer, path), slice(0, matrix.outputs) if is_down else width, expert)
                encoded = in_encoding(stored, matrix.encoding, dtype, (layer, path))
                pack(encoded.part(width.start if is_down else 0, matrix.outputs, matrix.inputs), matrix, words)

        return write

    def sized(self, demand: Demand, layout: Layout, dtype: np.dtype, backend: Backend, under_lora: bool) -> Demand:
        """`--resident_experts` is then a share of the experts as they are, since the user has no plain ones in mind."""
        return dataclasses.replace(super().sized(demand, layout, dtype, backend, under_lora), unpacked_bytes=None)


PLAIN, PACKED = Format(), PackedFormat()


def _able(backend: Backend, op: ModuleType, kind: str, format: str, reason: str | None) -> Backend:
    """XLA computes `op` if its kernels for this `kind` of experts have failed a check, or for the `reason`."""
    name = op.__name__.rpartition(".")[2]
    if kind in backend.failed:
        return backend.without(name, "")
    return backend.without(name, f"XLA computes {name} for {format}: {reason}") if reason else backend


def _sizes(layout: Layout) -> tuple[int, int]:
    """The width and the hidden size of a device's experts."""
    assert layout.local.moe is not None
    return layout.local.moe.width, layout.local.hidden
