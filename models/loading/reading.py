"""Makes a described model real. Each device's part of each weight goes from the files straight to its place."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ...common.progress import Progress, no_progress
from ...kernels.formats.coded.packing import pack
from ...paging.disk.mesh_pool import MeshPool
from ...paging.pools.buffers import Piece, assemble, fill_rows
from ...paging.pools.packed import Packing
from ...paging.store import ExpertStore, assemble_experts, fill_store
from ..architecture import MatrixKey
from ..deployment import Deployment
from ..model import Model, weight_demand
from ..network.coded import whole_hidden
from ..network.ngrams import ngrams_in
from ..parallel import processes
from ..parallel.spreading import describe_spread, from_parts, own_devices, part_on
from ..weights.checkpoint import Checkpoint
from ..weights.disk_experts import from_checkpoint, from_store
from ..weights.expert_reading import read_ahead, stack_expert
from ..weights.matrices import in_encoding
from ..weights.random import RandomWeights

_PIECE_BYTES = 64 * 2**20
_CODED_PIECE_WEIGHTS = 2**20

type RawExperts = dict[Any, dict[int, np.ndarray]]  # Those that did not pack, by device and by number in its pool.


def load_weights(
    described: Model, weights: Checkpoint | RandomWeights, progress: Progress = no_progress
) -> tuple[Model, RawExperts]:
    """Beyond the plan's weights, a device holds one piece of scratch. The raw experts are for `with_raw_experts`."""
    check_unchanged = weights.watch(strictly=False)
    reader, decoder = _Reader(described, weights, progress), nnx.clone(described.decoder)
    for layers, path, parameter in decoder.parameters():
        parameter.set_value(reader.parameter(parameter, path, layers))
    for ngrams in ngrams_in(decoder):
        ngrams.look_up = weights.ngram_table(ngrams.spec)
    store = described.experts and reader.store(described.experts)
    check_unchanged()
    return dataclasses.replace(described, decoder=decoder, experts=store), reader.raw


def with_raw_experts(model: Model, raw: RawExperts, deployment: Deployment) -> Model:
    """Puts the experts that did not pack on their devices, under a `deployment` that has room for them."""
    store, demand = model.experts, deployment.plan.demand
    assert store is not None and isinstance(store.packing, Packing)

    def spread(shape: tuple[int, ...], dtype: Any, make: Any) -> jax.Array:
        own = jax.ShapeDtypeStruct(shape, dtype, sharding=model.memories.device)
        return from_parts(describe_spread(model.layout, own, "pager"), make)

    def table(device: Any, spec: jax.ShapeDtypeStruct) -> jax.Array:
        places = np.full(spec.shape, -1, np.int32)
        places.flat[list(raw[device])] = range(len(raw[device]))
        return jax.device_put(places, spec.sharding)

    shape = demand.raw_experts, 3, store.packing.width, store.packing.hidden
    storage = model.backend.storage_dtype(model.dtype)
    packed = dataclasses.replace(
        store.packing,
        raw=spread(shape, storage, lambda device, spec: assemble_experts(spec, raw[device].values())),
        raw_table=spread((demand.layers, demand.experts), np.int32, table),
    )
    return dataclasses.replace(model, experts=dataclasses.replace(store, packing=packed)).under(deployment)


class _Reader:
    def __init__(self, model: Model, weights: Checkpoint | RandomWeights, progress: Progress) -> None:
        self.raw: RawExperts = {device: {} for device in own_devices(model.memories)}
        self._model, self._layout, self._weights, self._progress = model, model.layout, weights, progress
        demand = weight_demand(model.architecture, model.dtype, model.layout, model.backend)
        self._write = model.deployment.format.writer(weights, model.dtype, model.plan.on_disk)
        self._done, self._total = 0, (demand.weights + demand.all_experts) * len(self.raw)

    def parameter(self, parameter: nnx.Param, path: str, layers: Sequence[int | None]) -> jax.Array:
        def pieces(device: Any) -> Iterator[Piece]:
            for place, layer in enumerate(layers):
                if parameter.coded:
                    own = self._coded_pieces(device, (layer, path), parameter, place)
                else:
                    own = self._pieces(device, layer, path, parameter)
                yield from own if layer is None else (Piece((place, *start), values[None]) for start, values in own)

        return from_parts(parameter.get_value(), lambda device, spec: assemble(spec, pieces(device)))

    def store(self, described: ExpertStore) -> ExpertStore:
        size = math.prod(self._expert_shape) * self._model.dtype.itemsize
        if pool := self._model.disk_pool:
            self._open(pool, lambda rows: self._count(rows * size))
            return described
        (whole,) = jax.tree.leaves(described)

        def stored(device: Any, spec: jax.ShapeDtypeStruct) -> Iterator[np.ndarray]:
            write = self._expert_writer(device)

            def read(index: int) -> np.ndarray:
                write(index, row := np.empty(spec.shape[1:], spec.dtype))
                return row

            for row in read_ahead(read, range(spec.shape[0]), size):
                self._count(size)
                yield row

        def make(device: Any, spec: jax.ShapeDtypeStruct) -> jax.Array:
            if device.platform != "cpu":
                return assemble_experts(spec, stored(device, spec))
            return fill_rows(spec, self._expert_writer(device), lambda rows: self._count(rows * size))

        if self._layout.shape.devices > 1:
            return jax.tree.map(lambda _: from_parts(whole, make), described)
        (device,), backend = self.raw, self._model.backend
        if backend.miss_copy == "host":
            return fill_store(described, stored(device, whole), backend)
        return jax.tree.map(lambda _: make(device, whole), described)

    def _open(self, pool: MeshPool, written: Callable[[int], None]) -> None:
        """Plain experts need only be turned as they are read. Those of another format would take too long to make.

        Nor can a part of an expert's width be read alone from a checkpoint, where it has a piece of each row of `down`.
        """
        layout, format, count = self._layout, self._model.deployment.format, pool.shape[0]
        axes = layout.mesh_axes("experts") + layout.mesh_axes("width")
        parts = {device: part_on(layout, device, axes) for device in self.raw}
        holders = {part: device for device, part in parts.items()}  # One stands for all that have the same part.
        self.raw = {device: self.raw[holders[part]] for device, part in parts.items()}
        held = sorted(holders)  # All the parts, unless other processes have some.
        writers = [self._expert_writer(holders[part]) for part in held]
        rows = jax.ShapeDtypeStruct((len(held) * count, *pool.shape[1:]), pool.dtype)

        def write(index: int, row: np.ndarray) -> bool:
            place, own = divmod(index, count)
            writers[place](own, row)
            return own not in self.raw[holders[held[place]]]

        if format.name is None and layout.parts("width") == 1:
            read = from_checkpoint(rows, self._weights, write)
            written(count * len(parts))
        else:
            cut = layout.parts("experts"), layout.parts("width"), layout.placement, held
            form, copies = (format.name or "plain", format, self._model.dtype, *cut), len(parts) // len(holders)
            read = from_store(rows, self._weights, write, form, lambda done: written(done * copies))
        firsts = {part_on(layout, x, layout.mesh_axes("pager")): held.index(part) * count for x, part in parts.items()}
        pool.open(read, firsts, processes.fail_in_step)

    def _pieces(self, device: Any, layer: int | None, path: str, parameter: nnx.Param) -> Iterator[Piece]:
        axes, dtype = parameter.axes[layer is not None :], np.dtype(parameter.own_dtype or self._model.dtype)
        cuts, whole = self._layout.cuts(axes), tuple(axis.size for axis in axes)
        first, *starts = (cut.starts[part_on(self._layout, device, cut.mesh_axes)] for cut in cuts)
        rows, *sizes = (cut.size for cut in cuts)
        piece_bytes = min(_PIECE_BYTES, self._model.plan.demand.scratch or _PIECE_BYTES)
        step = max(1, piece_bytes // (math.prod(sizes) * dtype.itemsize))
        for row in range(0, rows, step):
            shape = min(step, rows - row), *sizes
            region = tuple(map(_span, (first + row, *starts), shape, whole))
            if all(span.start < span.stop for span in region):
                values = self._weights.read_parameter(layer, path, region, whole).astype(dtype, copy=False)
            else:
                values = np.zeros(shape, dtype)
            self._count(math.prod(shape) * dtype.itemsize)
            yield Piece((row, *[0] * len(sizes)), _padded(values, shape))

    def _coded_pieces(self, device: Any, key: MatrixKey, parameter: nnx.Param, place: int) -> Iterator[Piece]:
        """Runs of panels, of which a device keeps its share of the rows."""
        layout, matrix, axes = self._layout, parameter.coded[place], whole_hidden(parameter.axes[-2:])
        first_output, first_input = (cut.starts[part_on(layout, device, cut.mesh_axes)] for cut in layout.cuts(axes))
        described, columns = parameter.get_value(), matrix.panels.columns
        rows = described.sharding.shard_shape(described.shape)[-2]
        top = part_on(layout, device, layout.mesh_axes("hidden")) * rows
        panels = max(_CODED_PIECE_WEIGHTS // (columns * matrix.inputs), 1)

        def read(panel: int) -> Piece:
            count, start = min(panels, matrix.panel_count - panel), panel * matrix.panel_rows - top
            words = np.zeros((count * matrix.panel_rows, columns), described.dtype)
            outputs = _span(
                first_output + panel * columns, count * columns, min(first_output + matrix.outputs, axes[0].size)
            )
            if outputs.start < outputs.stop:
                encoded = in_encoding(self._weights.read_matrix(key, outputs), matrix.encoding, self._model.dtype, key)
                pack(encoded.part(first_input, len(encoded.codes), matrix.inputs), matrix, words)
            return Piece((max(start, 0), 0), words[max(-start, 0) : rows - start])

        own = range(top // matrix.panel_rows, min(-(-(top + rows) // matrix.panel_rows), matrix.panel_count), panels)
        yield from read_ahead(read, own, 4 * _CODED_PIECE_WEIGHTS)
        self._count(rows * columns * described.dtype.itemsize)

    @property
    def _expert_shape(self) -> tuple[int, int, int]:
        own = self._layout.local
        assert own.moe is not None
        return 3, own.moe.width, own.hidden

    def _expert_writer(self, device: Any) -> Callable[[int, np.ndarray], None]:
        """Stores a device's expert by its number, on any thread. One that does not pack leaves zeros, and is `raw`."""
        layout, moe, own = self._layout, self._model.architecture.moe, self._layout.local.moe
        assert moe is not None and own is not None
        width = _span(part_on(layout, device, layout.mesh_axes("width")) * own.width, own.width, moe.width)
        first = part_on(layout, device, layout.mesh_axes("experts")) * own.experts
        places: list[tuple[int, int]] = []
        for layer, placed in zip(layout.architecture.expert_layers, layout.placed_experts, strict=True):
            held = placed[first : first + own.experts]
            held = np.where(held < moe.experts, held, held.min())  # No token goes to a spare place.
            places += [(layer, expert) for expert in held.tolist()]

        def read(index: int, into: np.ndarray | None = None) -> np.ndarray:
            expert = np.empty(self._expert_shape, jnp.bfloat16) if into is None else into
            if width.start < width.stop:
                stack_expert(self._weights.read_expert(*places[index], width), expert)
            else:
                expert[:] = 0
            return expert

        def write(index: int, row: np.ndarray) -> None:
            if (expert := self._write((*places[index], width), functools.partial(read, index), row)) is not None:
                self.raw[device][index] = expert

        return write

    def _count(self, size: int) -> None:
        self._done += size
        self._progress("Loading weights", self._done, self._total)


def _span(start: int, size: int, end: int) -> slice:
    return slice(start, min(start + size, end))


def _padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape == shape:
        return values
    return np.pad(values, [(0, size - own) for size, own in zip(shape, values.shape, strict=True)])
