"""One forward step over a batch, with paged KV and paged experts."""

__all__: list[str] = []
