"""The engine's sizes, and how its memory is split between expert slots and the KV cache."""

__all__: list[str] = []
