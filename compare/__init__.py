"""Platforms, and checking kernels and steps on them."""

__all__: list[str] = []
