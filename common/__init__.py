"""Plumbing that every other folder may use. Nothing here imports JAX."""

__all__: list[str] = []
