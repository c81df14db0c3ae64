"""A model whose own weights a run has tuned: the files that hold them, and opening the run as a model."""

__all__: list[str] = []
