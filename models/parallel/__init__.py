"""Several devices and processes: the mesh, what each device holds, and what they exchange."""

__all__: list[str] = []
