"""Which tokens are in the next step, and which KV pages they use. Plain Python, with no tensors."""

__all__: list[str] = []
