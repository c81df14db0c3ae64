"""Where a model's weights come from: a checkpoint, or a random draw."""

__all__: list[str] = []
