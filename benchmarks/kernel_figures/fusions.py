"""The bytes that a program of plain XLA moves, which has no block transfers to count."""

import math
import re

from .transfers import Uncountable

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\](\{[^}]*\})?")
_MOVE_NOTHING = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


def count_fusions(text: str, ragged_share: float = 1.0) -> int:
    """The least that a compiled program can move: each of its operations reads its operands and writes its result once.

    Arrays that a TPU keeps in VMEM are left out. A ragged product reads only `ragged_share` of its largest operand.
    """
    sizes, total = {}, 0.0
    for name, result, kind, operands, rest in _INSTRUCTION.findall(text[text.index("\nENTRY ") :].partition("\n}")[0]):
        if kind in ("while", "conditional", "call"):
            raise Uncountable(f"it uses {kind}")
        sizes[name] = 0 if kind.endswith("-start") else _bytes(result)  # Its `-done` has the result.
        if kind not in _MOVE_NOTHING:
            read = [sizes[operand] for operand in re.findall(r"%[\w.-]+", operands)]
            skipped = (1 - ragged_share) * max(read) if "kCustom" in rest and "ragged_dot" in rest else 0
            total += sizes[name] + sum(read) - skipped
    return round(total)


def _bytes(result: str) -> int:
    return sum(
        math.prod(map(int, filter(None, shape.split(","))))
        * (1 if kind == "pred" else int(re.sub(r"\D", "", kind)) // 8)
        for kind, shape, layout in _ARRAY.findall(result)
        if "S(" not in layout
    )
