"""Reads bytes, cycles and spills from the TPU and GPU compilers, for the tables of kernels."""

__all__: list[str] = []
