"""What the TPU kernels of all ops share."""

__all__: list[str] = []
