"""Byte counts as people write them."""

import math
import re
from fractions import Fraction

from .errors import UserError

_PREFIXES = "kmgt"


def parse_size(text: str) -> int:
    """Bytes in a size such as `24GiB`, `16 GB`, `512M` or `1000`. GB is 10**9; GiB and a bare G are 2**30."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(b|ib?)?|b)?\s*", text.lower())
    if not found:
        raise UserError(f"{text!r} is not a size: write a number and a unit, such as 24GiB, 16GB or 512MiB")
    number, prefix, suffix = found.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * (1000 if suffix == "b" else 1024) ** power)


def format_size(size: int) -> str:
    """Text that `parse_size` reads as at least `size`, so that a suggested budget is never too small."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size}B"
    return f"{math.ceil(Fraction(size * 100, 1024**power)) / 100:.2f}{_PREFIXES[power - 1].upper()}iB"


def ceil_power_of_two(count: int) -> int:
    """Similar sizes that are rounded so share one compiled program."""
    return 1 << (count - 1).bit_length()
