"""The large arrays that hold experts, and what their formats ask of a computation."""

__all__: list[str] = []
