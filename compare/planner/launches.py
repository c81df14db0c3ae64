"""The launches of a GPU program, and how often its host waits for the device, from XLA's dump of its *thunks*.

A thunk is one thing that the runtime does: a launch, a loop, a branch, or a CUDA graph of others.
"""

import re
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"( *)(\d+): k(\w+)|\s*(?:No thunks\.\s*)?(\w+):$")
_NO_LAUNCH = ("AsyncDone", "Sequential")


class Thunk(NamedTuple):
    kind: str
    turns: int | None  # Of a loop, if the compiler knows them.
    parts: list[list["Thunk"]]  # A loop's condition and body, a branch's cases, or what it holds.


def dump_flags(folder: str, program: str) -> str:
    """For `XLA_FLAGS`."""
    return f"--xla_dump_to={folder} --xla_dump_hlo_module_re={program}"


def read_thunks(folder: str, program: str, text: str) -> list[Thunk]:
    """Of the `program` that was compiled under `dump_flags`, and has that `text`."""

    def dumped(name: str) -> str:
        (path,) = Path(folder).glob(f"*.jit_{program}.thunk_{name}.txt")
        return path.read_text()

    turns = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', text))
    names = re.findall(r'profile_annotation: "(\S+)"\s+thunk_id: (\d+)', dumped("metadata"))
    loops = {int(number): int(turns[name]) for name, number in names if name in turns}
    return parse_thunks(dumped("sequence_after_thunk_passes"), loops)


def parse_thunks(dump: str, turns: dict[int, int]) -> list[Thunk]:
    """`turns` has those of the loops whose length is known, by their number in the dump."""
    program = Thunk("Sequential", None, [])
    enclosing = [(-1, program)]
    for line in filter(None, map(_LINE.match, dump.splitlines())):
        if line[4]:  # The heading of a part. Its indent says nothing, but its owner is the innermost that lacks it.
            first = line[4] in ("condition", "false_branch", "branch_0")
            kind = "While" if line[4] in ("condition", "body") else "Conditional"
            while not first and not (enclosing[-1][1].kind == kind and len(enclosing[-1][1].parts) == 1):
                enclosing.pop()
            enclosing[-1][1].parts.append([])
            continue
        while enclosing[-1][0] >= len(line[1]):
            enclosing.pop()
        thunk, parts = Thunk(line[3], turns.get(int(line[2])), []), enclosing[-1][1].parts
        parts += [] if parts else [[]]
        parts[-1].append(thunk)
        enclosing.append((len(line[1]), thunk))
    return program.parts[0] if program.parts else []


def count_launches(thunks: list[Thunk]) -> int:
    """Kernels, copies and fills. A branch takes its shortest case, and a loop of unknown length one turn."""

    def of(thunk: Thunk) -> int:
        counts = list(map(count_launches, thunk.parts))
        if thunk.kind == "While":
            return sum(counts) if thunk.turns is None else thunk.turns * counts[1]
        return min(counts, default=thunk.kind not in _NO_LAUNCH)

    return sum(map(of, thunks))


def count_waits(thunks: list[Thunk]) -> int:
    """The host waits to decide a branch or a loop of unknown length, unless it is in a graph. This is the most."""

    def of(thunk: Thunk) -> int:
        inside = max(map(count_waits, thunk.parts), default=0)
        if thunk.kind == "CommandBuffer":
            return 0
        if thunk.kind == "While":
            return inside + 1 if thunk.turns is None else inside * thunk.turns
        return inside + (thunk.kind == "Conditional")

    return sum(map(of, thunks))


def layer_launches(thunks: list[Thunk]) -> int:
    """In one turn of the loop that has the most launches, which is the loop over layers."""
    return count_launches(max((x for x in thunks if x.kind == "While"), key=lambda x: count_launches([x])).parts[1])
