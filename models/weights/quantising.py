"""Quantises experts as they load, and keeps them on disk for the next start.

Each expert has a file: a stamp of what it was made from, a checksum, and its words. One that is stale, damaged or
missing is made again, so an interrupted load goes on where it stopped and the folder is safe to delete.
"""

import contextlib
import hashlib
import logging
import math
import os
import shutil
import threading
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...common.cache import QUANTISED, SPARE_DISK, cache_folder, make_room
from ...common.errors import UserError
from ...common.files import replacing
from ...kernels.formats.quantised import BITS, DTYPE, encode, quantised_shape
from ..hf.gguf_names import is_drafting_file
from ..machine.backends import load_host_functions
from .checkpoint import Checkpoint
from .random import RandomWeights

_log = logging.getLogger(__name__)


class Quantiser:
    """Any thread may call `write`, and several processes may share the folder. It is written to if it `keeps`."""

    def __init__(self, weights: Checkpoint | RandomWeights, expert_dtype: str, keeps: bool) -> None:
        self._architecture = weights.architecture
        self._name, self._folder, self._stamps = expert_dtype, None, dict[int, bytes]()
        self._lock, self._started, self._writable = threading.Lock(), False, keeps
        if isinstance(weights, Checkpoint):
            source = os.fsencode(weights.files.origin.resolve())
            self._folder = cache_folder() / QUANTISED / f"{hashlib.sha256(source).hexdigest()[:16]}-{expert_dtype}"
            versions = weights.files.versions()
            # A drafting layer's own file comes and goes with --speculative_tokens, and the other layers stay the same.
            others = [version for version in versions if not is_drafting_file(version[0])]
            for layer in weights.experts:
                own = versions if layer == weights.architecture.drafter else others
                self._stamps[layer] = hashlib.sha256(repr((encode.VERSION, own)).encode()).digest()

    def write(self, layer: int, expert: int, width: slice, read: Callable[[], np.ndarray], words: np.ndarray) -> None:
        """Fills `words` for the part `width` of an expert. `read` gives that as bfloat16 [3, F, H], if it is needed."""
        path = self._folder and self._folder / f"{layer}-{expert}-{width.start}-{width.stop}-{words.shape[1]}"
        if path and _load(path, self._stamps[layer], words):
            return
        self._start()
        if (made := encode.quantise(read(), BITS[self._name])) is None:
            raise UserError(
                f"Expert {expert} of layer {layer} has a weight that is NaN or not within ±1,024, and cannot be "
                "quantised; if the checkpoint is sound, leave out --expert_dtype"
            )
        words[:] = made
        if path and self._writable:
            self._save(path, self._stamps[layer], made)

    def _start(self) -> None:
        with self._lock:
            if self._started:
                return
            self._started = True
            where = f", once, into {self._folder}" if self._make_room() else ""
            _log.info("Quantising the experts to %s%s", self._name, where)
            if reason := load_host_functions():
                _log.warning("NumPy quantises them, over ten times more slowly, as %s", reason)

    def _make_room(self) -> bool:
        """Whether they will be kept."""
        architecture, moe = self._architecture, self._architecture.moe
        if self._folder and self._writable and moe:
            words = math.prod(quantised_shape(moe.width, architecture.hidden, BITS[self._name]))
            size = len(architecture.expert_layers) * moe.experts * words * DTYPE.itemsize
            try:
                make_room(size, self._folder, replaces=True)
            except UserError as error:
                _log.warning("The next start will quantise the experts again. %s", error)
                self._writable = False
        return bool(self._folder and self._writable)

    def _save(self, path: Path, stamp: bytes, words: np.ndarray) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free < words.nbytes + SPARE_DISK:
                raise OSError("the disk is nearly full")
            with replacing(path) as partial, partial.open("wb") as file:
                file.writelines([_header(stamp, words), words.data])
        except OSError as error:
            with self._lock:
                if self._writable:
                    _log.warning(
                        "Cannot keep the quantised experts in %s (%s), so the next start makes them again; "
                        "PAGEDMOE_CACHE moves the folder",
                        path.parent,
                        error,
                    )
                self._writable = False


def _header(stamp: bytes, words: np.ndarray) -> bytes:
    return stamp + zlib.crc32(words.data).to_bytes(4)


def _load(path: Path, stamp: bytes, words: np.ndarray) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        header = file.read(len(stamp) + 4)
        return (
            header.startswith(stamp) and file.readinto(words.data) == words.nbytes and header == _header(stamp, words)
        )
    return False
