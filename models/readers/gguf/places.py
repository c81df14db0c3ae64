"""Where the shards of one GGUF model are: on this machine, or on the hub."""

import abc
import copy
import os
from pathlib import Path
from typing import Any

from ....common.errors import UserError
from ....common.files import version_of
from ...hf.gguf_names import choose_model, drafting_files, has_tag, shards_of


class Shards(abc.ABC):
    """Attributes:
    folder: Where they are, or will be once they are fetched.
    sizes: In bytes, by name, in the shards' order.
    location: A name that opens them from any working directory.
    identity: Changes when they do.
    """

    folder: Path
    sizes: dict[str, int]
    location: str
    identity: Any
    commit: str | None = None

    def origin(self, name: str) -> str:
        """For errors."""
        return str(self.folder / name)

    def is_here(self, name: str) -> bool:
        return (self.folder / name).exists() and (self.folder / name).stat().st_size == self.sizes[name]

    def read(self, name: str, start: int, stop: int) -> bytes:
        with (self.folder / name).open("rb") as file:
            return os.pread(file.fileno(), stop - start, start)

    @abc.abstractmethod
    def fetch(self) -> None: ...

    @abc.abstractmethod
    def drafting_files(self) -> list[str]:
        """Those in the same repository that may hold the model's drafting layer, with the likeliest first."""

    @abc.abstractmethod
    def beside(self, name: str) -> "Shards":
        """Opens one of the `drafting_files`."""


def files_in(folder: Path) -> list[str]:
    """Also the GGUF files in its subfolders, where the hub's repositories keep each large model."""
    return [file.relative_to(folder).as_posix() for pattern in ("*", "*/*.gguf") for file in folder.glob(pattern)]


class LocalShards(Shards):
    def __init__(self, any_shard: Path) -> None:
        self.folder, names = any_shard.parent, shards_of(any_shard.name)
        self.location = os.path.abspath(self.folder / names[0])
        try:
            stats = {name: (self.folder / name).stat() for name in names}
        except OSError as error:
            fix = "put all the shards in one folder" if len(names) > 1 else "check the path"
            raise UserError(f"Cannot read {error.filename} ({error.strerror}); {fix}") from error
        self.sizes = {name: stat.st_size for name, stat in stats.items()}
        self.identity = self.location, list(map(version_of, stats.values()))

    def fetch(self) -> None:
        pass

    def drafting_files(self) -> list[str]:
        root = Path(self.location).parent
        root = root.parent if has_tag(root.name) else root
        sizes = {name: (root / name).stat().st_size for name in files_in(root) if os.path.isfile(root / name)}
        return [str(root / name) for name in drafting_files(next(iter(self.sizes)), sizes)]

    def beside(self, name: str) -> Shards:
        return LocalShards(Path(name))


class HubShards(Shards):
    def __init__(self, repository: str, tag: str, revision: str | None) -> None:
        from ...hf.hub import list_files

        self._repository, self.location = repository, f"{repository}:{tag}"
        self.folder, self._listed = list_files(repository, revision)
        self.commit = self.folder.name
        self._select(choose_model(repository, self._listed, tag))

    def _select(self, names: list[str]) -> "HubShards":
        if missing := [name for name in names if name not in self._listed]:
            raise UserError(f"{self._repository} lacks the shard {missing[0]}; use another tag or --revision")
        self.sizes, self.identity = {name: self._listed[name] for name in names}, (self._repository, self.commit, names)
        return self

    def drafting_files(self) -> list[str]:
        return drafting_files(next(iter(self.sizes)), self._listed)

    def beside(self, name: str) -> Shards:
        return copy.copy(self)._select(shards_of(name))

    def origin(self, name: str) -> str:
        return f"{self._repository}/{name}"

    def read(self, name: str, start: int, stop: int) -> bytes:
        from ...hf.hub import fetch_range

        if self.is_here(name):
            return super().read(name, start, stop)
        return fetch_range(self._repository, self.folder, name, start, stop)

    def fetch(self) -> None:
        from ...hf.hub import fetch_files

        fetch_files(self._repository, self.folder, list(self.sizes))
