"""Which examples share a sequence. grain packs only streams, whose position is more than a step number."""

import bisect
from collections.abc import Sequence


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best fit, longest first. No example is split, and sequences are in the order of their first examples."""
    sequences: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # The keys of `by_room`, sorted.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(rooms, lengths[index])
        if place == len(rooms):
            room, sequence = capacity, []
            sequences.append(sequence)
        else:
            room = rooms[place]
            sequence = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        sequence.append(index)
        room -= lengths[index]
        if room not in by_room:
            bisect.insort(rooms, room)
        by_room.setdefault(room, []).append(sequence)
    return sorted(map(sorted, sequences))
