"""What makes two models the same: what they compute, and not where their files are or how those are cut into shards."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...common import checksums
from ...common.cache import cache_folder
from ...common.files import write_whole
from ...common.progress import Progress, no_progress
from ..architecture import Architecture
from ..families import family_of
from ..hf.config import Config
from ..parallel import processes
from ..readers.stored import Stored
from .checkpoint import Checkpoint, arrays_of
from .source import ModelSource

_PIECE_VALUES = 2**24  # Each thread maps this much of a tensor at a time. Stored checksums depend on it.


class Identity(NamedTuple):
    """The config is kept whole, so that a later release can compare it with another by its own reading of both."""

    config: Mapping[str, Any]
    weights: str | None  # Their checksum, or None for random ones.

    @classmethod
    def of(cls, source: ModelSource, random_weights: bool = False, progress: Progress = no_progress) -> "Identity":
        """Reads every weight, unless these files have been read before."""
        return cls(source.config.values, None if random_weights else _checksum(source.open_checkpoint(), progress))

    def require_same(self) -> None:
        """Refuses the processes of a job if one has another model, as a host with a stale copy has."""
        config = checksums.of_json(dict(_flat(self.config)))
        own = {"a config with the checksum": config, "weights with the checksum": self.weights}
        processes.require_same(own, "give them all the same model")

    def difference(self, source: ModelSource, progress: Progress = no_progress) -> str | None:
        """What `source` has that this model had not, such as "other weights"."""
        if _computation(Config(self.config, "the run's record")) != _computation(source.config):
            was, now = dict(_flat(self.config)), dict(_flat(source.config.values))
            keys = sorted(was.keys() | now.keys(), key=lambda key: (key not in was or key not in now, key))
            changes = [f"{key} is {now.get(key)}, not {was.get(key)}" for key in keys if was.get(key) != now.get(key)]
            return f"another config ({'; '.join(changes[:4])})"
        if self.weights and self.weights != _checksum(source.open_checkpoint(), progress):
            return "other weights"
        return None


def _computation(config: Config) -> Architecture:
    return dataclasses.replace(family_of(config).read(config), max_positions=0)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif key not in ("transformers_version", "_name_or_path"):
            yield prefix + key, value


def _checksum(checkpoint: Checkpoint, progress: Progress) -> str:
    """It is remembered for as long as the files stay as they are."""
    files, drafting = checkpoint.files, ["with a drafting layer"] * bool(checkpoint.architecture.drafter)
    path = cache_folder() / "checksums" / checksums.of_json([str(files.origin.resolve()), files.versions(), *drafting])
    with contextlib.suppress(OSError, ValueError):
        return checksums.unsealed(path.read_bytes()).decode()
    parts, report = list(_parts(checkpoint)), functools.partial(progress, "Checking weights")
    found = checksums.of_parts(parts, _of_part, lambda done: report(done, len(parts)))
    with contextlib.suppress(OSError):
        write_whole(path, checksums.sealed(found.encode()))
    return found


def _of_part(part: Stored) -> str:
    return "".join(checksums.of_array(array.reshape(-1)) for array in arrays_of(part.read()))


def _parts(checkpoint: Checkpoint) -> Iterator[Stored]:
    """In an order that depends on neither the tensors' names nor whether experts are fused."""
    for _, stored in sorted(checkpoint.parameters.items(), key=lambda item: str(item[0])):
        rows, *others = stored.shape
        step = max(1, _PIECE_VALUES // math.prod(others))
        yield from (stored.part(first, min(step, rows - first)) for first in range(0, rows, step))
    for _, experts in sorted(checkpoint.experts.items()):
        for matrices in experts:
            yield from matrices
