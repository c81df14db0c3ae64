"""`pagedmoe replay`: each paging policy's misses on a recorded routing trace."""

__all__: list[str] = []
