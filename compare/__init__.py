"""Platforms: planning for them, measuring on them, and checking kernels and steps on them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import plan

__all__ = ["plan"]


def __getattr__(name: str) -> Any:
    """Imports JAX late: a benchmark's client does without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)
