"""The decoder, and reading Hugging Face checkpoints into it."""

__all__: list[str] = []
