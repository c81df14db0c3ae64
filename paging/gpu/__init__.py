"""The pager's decisions for a layer as one GPU kernel. Import its modules late, as they import Pallas."""

__all__: list[str] = []
