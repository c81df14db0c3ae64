"""Lossless packing of bfloat16 experts into about 12.2 bits a weight. `layout.py` has the format."""

__all__: list[str] = []
