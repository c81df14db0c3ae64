"""A GPU's expert kernels read packed experts themselves. XLA unpacks them where it also stands in for those."""

from ..formats.packed.layout import RECORD_COLUMNS
from .xla import unpack as unpack


def unsupported(width: int, hidden: int) -> str | None:
    if hidden % RECORD_COLUMNS:
        return f"packing on a GPU needs a hidden size that is a multiple of {RECORD_COLUMNS}, not {hidden}"
    return None
