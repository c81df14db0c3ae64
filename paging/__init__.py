"""Expert paging: the host pool, the device slots, eviction policies and the memory budget."""

__all__: list[str] = []
