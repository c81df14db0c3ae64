"""Which expert gives up its slot. `base.py` has the interface, and each other policy is one file."""

__all__: list[str] = []
