"""Expert paging: the host pool, the device slots, eviction policies and the memory budget."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .policies.base import Policy, Usage

__all__ = ["Policy", "Usage"]


def __getattr__(name: str) -> Any:
    """Imports JAX late: `pagedmoe --help` and the budget do without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .policies import base as policy

    return getattr(policy, name)
