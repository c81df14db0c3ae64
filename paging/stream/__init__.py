"""Experts that pass through two buffers instead of the slots, for steps that need nearly all of them."""

__all__: list[str] = []
