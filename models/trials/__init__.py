"""Runs kernels beside their references on random arrays: before a first run, and for `pagedmoe check`."""

__all__: list[str] = []
