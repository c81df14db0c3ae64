"""Generating text: the engine, its HTTP server, and the public Python API."""

from typing import TYPE_CHECKING, Any

from ..common.errors import UserError
from .request import SamplingParams, Token

if TYPE_CHECKING:
    from .api import LLM, Completion

__all__ = ["LLM", "Completion", "SamplingParams", "Token", "UserError"]


def __getattr__(name: str) -> Any:
    """Imports JAX late: the server's workers do without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)
