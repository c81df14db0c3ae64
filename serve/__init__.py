"""Generating text."""

__all__: list[str] = []
