"""The decoder's arithmetic. It knows nothing of files, paging or LoRA."""

__all__: list[str] = []
