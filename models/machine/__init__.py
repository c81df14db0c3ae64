"""This machine's devices: their memory, their best kernels, and what checks have found."""

__all__: list[str] = []
