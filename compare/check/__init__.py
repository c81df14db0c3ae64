"""`pagedmoe check`: the kernels on this device beside their peers, or compiled for another."""

__all__: list[str] = []
