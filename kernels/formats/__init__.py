"""The ways in which weights are stored: each has its layout, its encoder and a decoder in plain XLA."""

__all__: list[str] = []
