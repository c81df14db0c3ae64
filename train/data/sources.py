"""What `--data` names: files, a hub dataset, or rows in memory, each with an optional weight."""

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.files import version_of
from ...common.places import is_url
from .files import file_rows, find_files, reading
from .findings import DataFindings
from .options import DataOptions
from .rows import Row

# One name, several, or rows in memory.
type Data = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Iterable[Mapping[str, Any]]

IN_MEMORY = "rows in memory"
_KEYS = ("config", "split", "revision", "weight")
_WITH_KEYS = re.compile(r"(.+?)((?:,\s*\w+=[^,]*)+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|te?xt|md|rst|gz|xlsx?|zip)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Source:
    """Attributes:
    name: Without its weight.
    pinned: As `--data` takes it, and with a hub dataset's commit.
    downloaded: A hub dataset's files, by the names that errors give them.
    """

    name: str
    pinned: str
    weight: float | None = None
    downloaded: Mapping[str, epath.Path] | None = None
    values: Iterable[Any] | None = None

    @functools.cached_property
    def files(self) -> Mapping[str, epath.Path]:
        if self.values is not None:
            return {}
        return self.downloaded or {str(file): file for file in find_files(self.name)}

    def rows(self, options: DataOptions, findings: DataFindings, is_first_reading: bool) -> Iterator[Row]:
        for number, value in enumerate(() if self.values is None else self.values, 1):
            yield Row(f"{self.name}, row {number}", json.loads(json.dumps(value, default=_plain)))
        for name, file in self.files.items():
            yield from file_rows(file, name, options, findings, is_first_reading)

    def versions(self) -> list[Any] | None:
        """What changes whenever the rows do, or None if nothing tells."""
        with reading(self.name):
            found = [_version(file) for file in self.files.values()]
        return None if self.values is not None or None in found else found


def open_sources(data: Data, held_out: bool = False, earlier: str | Sequence[str] | None = None) -> list[Source]:
    """Downloads hub datasets. They stay at the commits that the `earlier` pinned names have.

    Their usual split is `train`, or one for evaluation if they are `held_out`.
    """
    names: Any = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(names, Mapping) or hasattr(names, "iterrows") or not isinstance(names, Iterable):
        raise UserError("Data is a name, a list of names, or rows; for a DataFrame, give its to_dict('records')")
    if not (isinstance(names, Sequence) and names and all(isinstance(name, str | os.PathLike) for name in names)):
        return [Source(IN_MEMORY, IN_MEMORY, values=names)]
    before = dict(enumerate([earlier] if isinstance(earlier, str) else earlier or ()))
    return [_open(os.fspath(name), held_out, before.get(index, "")) for index, name in enumerate(names)]


def _parse(name: str) -> tuple[str, dict[str, str]]:
    if os.path.exists(name) or not (found := _WITH_KEYS.fullmatch(name)):
        return name, {}
    pairs = [[word.strip() for word in item.split("=", 1)] for item in found[2].split(",")[1:]]
    keys = {pair[0]: pair[1] for pair in pairs}
    if keys.keys() - set(_KEYS) or len(keys) < len(pairs) or not all(keys.values()):
        raise UserError(f"{name}: after its commas a source takes {'=, '.join(_KEYS)}=, each once and with a value")
    return found[1], keys


def _open(name: str, held_out: bool, earlier: str) -> Source:
    if name == IN_MEMORY:
        raise UserError("This run was given its rows in Python; give them again, or a file that holds them")
    place, keys = _parse(name)
    weighted = f",weight={keys['weight']}" if "weight" in keys else ""
    weight = _weight(name, keys.pop("weight")) if weighted else None
    # With a folder `data` here, `data/trian` is a slip and not a hub id.
    is_local = _FILE_NAME.fullmatch(place) or os.path.exists(place if keys else os.path.dirname(place))
    if is_local or not _HUB_ID.fullmatch(place):
        if keys:
            raise UserError(f"{name}: {next(iter(keys))} is for a hub dataset, but {place} is not one; leave it out")
        return Source(place, name, weight)
    from .hub_datasets import fetch_split

    was, its_keys = _parse(earlier)
    revision = keys.get("revision") or (its_keys.get("revision") if was == place else None)
    config, split, folder, files = fetch_split(place, keys.get("config"), keys.get("split"), revision, held_out)
    shown = f"{place},config={config},split={split}"
    paths = {f"{place}/{file}": epath.Path(folder / file) for file in files}
    return Source(shown, f"{shown},revision={folder.name}{weighted}", weight, paths)


def _weight(name: str, text: str) -> float:
    try:
        if 0 < (weight := float(text)) < math.inf:
            return weight
    except ValueError:
        pass
    raise UserError(f"{name}: the weight must be a number above 0, such as 3 or 0.25")


def _version(file: epath.Path) -> list[Any] | None:
    if is_url(file):
        stored = file.stat()
        return [str(file), stored.length, stored.mtime] if stored.mtime else None
    status = os.stat(file)
    return [os.path.realpath(file), *version_of(status)] if os.path.isfile(file) else None


def _plain(value: Any) -> Any:
    """NumPy's and Arrow's values, as Python's."""
    return dict(value) if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else str(value)
