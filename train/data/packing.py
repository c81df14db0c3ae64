"""Which examples share a sequence. grain packs only streams, whose position is more than a step number."""

import array
import bisect
from collections.abc import Sequence

import numpy as np

from .arrays import Ragged


def pack(lengths: Sequence[int] | np.ndarray, capacity: int) -> Ragged:
    """Best fit, longest first. No example is split, and sequences are in the order of their first examples."""
    lengths = np.asarray(lengths, np.int64)
    order, placed, count = np.argsort(-lengths, kind="stable"), array.array("q"), 0
    by_room: dict[int, array.array] = {}
    rooms: list[int] = []  # The keys of `by_room`, sorted.
    for length in memoryview(lengths[order]):
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            room, sequence, count = capacity, count, count + 1
        else:
            room = rooms[place]
            sequence = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        placed.append(sequence)
        room -= length
        if room not in by_room:
            bisect.insort(rooms, room)
            by_room[room] = array.array("q")
        by_room[room].append(sequence)
    homes = np.empty_like(order)
    homes[order] = placed
    firsts = np.unique(homes, return_index=True)[1][homes]  # For each example, the first of its sequence.
    return Ragged(np.argsort(firsts, kind="stable"), np.cumsum(np.unique(firsts, return_counts=True)[1]))
