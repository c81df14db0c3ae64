"""The large arrays that hold experts, and what their formats ask of a computation."""

from .coded import Coding
from .packed import Packing
from .quantised import Quantisation

__all__: list[str] = []

type StorageFormat = Packing | Quantisation | Coding
