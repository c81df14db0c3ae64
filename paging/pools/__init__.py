"""The large arrays that hold experts, and what their formats ask of a computation."""

from .coded import Coding
from .packed import Packing
from .quantised import Dequantising

__all__: list[str] = []

type StorageFormat = Packing | Dequantising | Coding
