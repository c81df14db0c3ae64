"""The compiled programs of a step, and the state on the device that they change."""

__all__: list[str] = []
