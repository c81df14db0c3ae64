"""Seeded random weights, for running a real-size model with no download."""

import functools
import zlib
from collections.abc import Callable

import numpy as np

from ...kernels.formats.coded import Encoded, Encoding
from ...kernels.formats.coded.random import random_matrix
from ..architecture import Architecture, MatrixKey, NgramSpec
from ..network.ngrams import LookUp
from .matrices import matrix_shapes

_STOCK = 2**22


class RandomWeights:
    """Reads like a `Checkpoint`. Drawing billions of normals is slow, so each matrix is a window of one stock."""

    def __init__(self, architecture: Architecture, dtype: np.dtype) -> None:
        self.architecture = architecture
        normals = np.random.default_rng(0).standard_normal(_STOCK + 1, np.float32)
        self._stock = (normals * architecture.hidden**-0.5).astype(dtype)

    def watch(self, strictly: bool) -> Callable[[], None]:
        return lambda: None

    def read_parameter(
        self, layer: int | None, path: str, region: tuple[slice, ...], shape: tuple[int, ...]
    ) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, self._stock.dtype)[region]
        return self._matrix(f"{layer}.{path}", region[0], shape[1])[:, region[1]]

    def read_expert(self, layer: int, expert: int, width: slice | None = None) -> list[np.ndarray]:
        assert self.architecture.moe is not None
        rows, hidden = width or slice(0, self.architecture.moe.width), self.architecture.hidden
        gate, up, down = (self._matrix(f"{layer}.{expert}.{part}", rows, hidden) for part in range(3))
        return [gate, up, down.T]

    def read_matrix(self, key: MatrixKey, rows: slice, expert: int | None = None) -> Encoded | np.ndarray:
        name, inputs = f"{key}.{expert}", self._shapes[key][1]
        if (encoding := self.architecture.encoding_of.get(key)) is None:
            return self._matrix(name, rows, inputs)
        stock, chosen = _coded_stock(encoding, inputs), np.arange(rows.start, rows.stop)
        chosen = (chosen + zlib.crc32(name.encode())) % len(stock.codes)
        codes, *factors = (array[chosen] for array in (stock.codes, *stock.factors))
        return Encoded(encoding, codes, tuple(factors))

    def ngram_table(self, spec: NgramSpec) -> LookUp:
        """It reads no disk."""
        return lambda ngrams: self._stock[ngrams.sum(1)[:, None] + np.arange(spec.width)].astype(np.float32)

    @functools.cached_property
    def _shapes(self) -> dict[MatrixKey, tuple[int, int]]:
        return matrix_shapes(self.architecture)

    def _matrix(self, name: str, rows: slice, columns: int) -> np.ndarray:
        # The stock's length is odd, so rows do not repeat when a matrix is larger than it.
        start = (zlib.crc32(name.encode()) + rows.start * columns) % len(self._stock)
        size = (rows.stop - rows.start) * columns
        window = self._stock[start : start + size]
        return np.concatenate([window, np.resize(self._stock, size - len(window))]).reshape(-1, columns)


@functools.cache
def _coded_stock(encoding: Encoding, inputs: int) -> Encoded:
    return random_matrix(np.random.default_rng(0), encoding, _STOCK // inputs | 1, inputs, inputs**-0.5)
