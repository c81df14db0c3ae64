"""Fine-tuning: data, objectives, the step, evaluation and export, and their public Python API."""

from typing import TYPE_CHECKING, Any

from ..common.errors import UserError

if TYPE_CHECKING:
    from .api import Result, Run, evaluate, export, finetune

__all__ = ["Result", "Run", "UserError", "evaluate", "export", "finetune"]


def __getattr__(name: str) -> Any:
    """Imports JAX late: checking data does without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)
