"""What the GPU kernels of all ops share."""

__all__: list[str] = []
