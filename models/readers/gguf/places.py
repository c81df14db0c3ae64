"""Where the shards of one GGUF model are: on this machine, or on the hub."""

import abc
import os
from pathlib import Path
from typing import Any

from ....common.errors import UserError
from ....common.files import version_of
from ...hf.gguf_names import choose_model, shards_of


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


class HubShards(Shards):
    def __init__(self, repository: str, tag: str, revision: str | None) -> None:
        from ...hf.hub import list_files

        self._repository, self.location = repository, f"{repository}:{tag}"
        self.folder, sizes = list_files(repository, revision)
        names = choose_model(repository, sizes, tag)
        if missing := [name for name in names if name not in sizes]:
            raise UserError(f"{repository} lacks the shard {missing[0]}; use another tag or --revision")
        self.sizes, self.commit = {name: sizes[name] for name in names}, self.folder.name
        self.identity = repository, self.commit, names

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
