"""The installed package's version."""

from importlib import metadata


def version() -> str:
    return metadata.version("pagedmoe")
