"""`pagedmoe check --full`: the whole product on this machine, with random weights, a stage at a time."""

__all__: list[str] = []
