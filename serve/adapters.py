"""Which adapter is in each place of the bank, the device's room for their factors. It holds no tensors."""

import dataclasses
import itertools
from collections.abc import Container, Iterator
from typing import NamedTuple

from ..common.errors import UserError
from ..common.options import Group
from ..models.lora.bank import NO_ROOM, Room
from .text.vocabulary import Vocabulary

ADAPTERS = Group("Adapters")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    """Room for adapters that are loaded later. The names are vLLM's."""

    max_loras: int | None = ADAPTERS.option(
        None, "The most adapters that are loaded at once. Default: 4 with --adapter_dir, or those of --adapter."
    )
    max_lora_rank: int = ADAPTERS.option(16, "The highest rank of an adapter that is loaded later.")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and value < 1:
                raise UserError(f"--{name} is {value}, but must be at least 1")

    @property
    def room(self) -> Room:
        return Room(self.max_loras, self.max_lora_rank) if self.max_loras else NO_ROOM


class Loaded(NamedTuple):
    place: int
    number: int  # Never used again, so that no cached prefix of the place's last adapter is found.
    vocabulary: Vocabulary


class AdapterPlaces:
    """Iterates over the names. Other threads may read it while the engine's changes it."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._loaded: dict[str, Loaded] = {}
        self._numbers = itertools.count()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._loaded))

    def __getitem__(self, name: str) -> Loaded:
        if (found := self._loaded.get(name)) is None:
            raise UserError(f"There is no adapter {name!r}; the loaded ones are {', '.join(self) or 'none'}")
        return found

    def free_place(self, name: str, in_use: Container[int] = ()) -> int:
        """For a new adapter. The places `in_use` belong to answers, even if their adapter has been removed."""
        if name in self._loaded:
            raise UserError(f"An adapter named {name!r} is loaded already; unload it first, or choose another name")
        taken = {loaded.place for loaded in list(self._loaded.values())}
        for place in range(self._places):
            if place not in taken and place not in in_use:
                return place
        fix = "unload one, or raise it" if self._places else "set it"
        raise UserError(f"There is room for {self._places} adapters (--max_loras); {fix}")

    def add(self, name: str, vocabulary: Vocabulary, in_use: Container[int] = ()) -> int:
        """Returns its place, which is the first that is free."""
        place = self.free_place(name, in_use)
        self._loaded[name] = Loaded(place, next(self._numbers), vocabulary)
        return place

    def remove(self, name: str) -> None:
        gone = self[name]
        self._loaded = {other: loaded for other, loaded in self._loaded.items() if loaded is not gone}
