"""A table of n-gram embeddings that stays in a checkpoint's files. A token reads one row of it for each head."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ...common.errors import UserError
from ...common.files import has_changed
from ..architecture import NgramSpec
from ..hf.tensor_files import FLOAT_TYPES, TensorFiles

TYPES = FLOAT_TYPES | {"F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn)}


class NgramTable:
    """A `LookUp`. Its rows go through the system's page cache, which keeps the popular ones if memory allows.

    Each head hashes the n-grams of one length into its own `sizes` rows from `offsets` on. `multipliers` has a factor
    for each token of the longest. The rows are those of the tensors `shards` in turn, and `values` makes
    float32 of some.
    """

    def __init__(
        self,
        spec: NgramSpec,
        hashing: tuple[np.ndarray, np.ndarray, np.ndarray],
        files: TensorFiles,
        shards: Sequence[str],
        values: Callable[[np.ndarray], Any],
    ) -> None:
        self._spec, (self._multipliers, self._sizes, self._offsets), self._values = spec, hashing, values
        self._shards = [files.tensors[name] for name in shards]
        self._firsts = np.cumsum([0, *(shard.shape[0] for shard in self._shards)])
        if not ((self._sizes > 0) & (self._offsets >= 0) & (self._offsets + self._sizes <= self._firsts[-1])).all():
            raise UserError(
                f"The n-gram table in {files.origin} has {self._firsts[-1]} rows, but its heads reach outside them; "
                "check that the download is complete"
            )
        # A GGUF model is described before it is downloaded.
        self._versions = {shard.file: shard.file.stat() for shard in self._shards if shard.file.exists()}

    def __call__(self, ngrams: np.ndarray) -> np.ndarray:
        rows, places = np.unique(self._rows(ngrams), return_inverse=True)
        return self._read(rows)[places].reshape(len(ngrams), -1)

    def _rows(self, ngrams: np.ndarray) -> np.ndarray:
        """[T, heads]. An n-gram does not reach back past an end token."""
        ngrams, end = ngrams.astype(np.int64), self._spec.end_token
        ngrams[:, 1:][np.logical_or.accumulate(ngrams[:, 1:] == end, axis=1)] = end
        hashes = np.bitwise_xor.accumulate(ngrams * self._multipliers, axis=1)[:, 1:]
        return hashes.repeat(len(self._sizes) // hashes.shape[1], 1) % self._sizes + self._offsets

    def _read(self, rows: np.ndarray) -> np.ndarray:
        dtype = TYPES.get(self._shards[0].dtype, np.dtype(np.uint8))  # Quantised blocks are bytes.
        owners = np.searchsorted(self._firsts, rows, side="right") - 1
        size, shards = self._shards[0].shape[1] * dtype.itemsize, [self._shards[owner] for owner in owners.tolist()]
        within = (rows - self._firsts[owners]).tolist()
        try:
            reads = [(self._opened[x.file], x.offset + row * size) for x, row in zip(shards, within, strict=True)]
            for descriptor, start in reads if hasattr(os, "posix_fadvise") else ():  # Puts them all in flight.
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)
            content = b"".join(os.pread(descriptor, size, start) for descriptor, start in reads)
        except OSError as error:
            raise UserError(f"Cannot read the n-gram table in {shards[0].file.parent}: {error.strerror}") from error
        for file in {shard.file for shard in shards}:
            if has_changed(self._opened[file], self._versions[file]):
                raise UserError(f"{file} changed while its n-gram table was read; start again")
        return self._values(np.frombuffer(content, dtype).reshape(len(rows), -1))

    @functools.cached_property
    def _opened(self) -> dict[os.PathLike, int]:
        opened: dict[os.PathLike, int] = {file: os.open(file, os.O_RDONLY) for file in self._versions}
        for descriptor in opened.values():
            weakref.finalize(self, os.close, descriptor)
        return opened
