"""What a run minimises. An objective is one file, and one entry here."""

import dataclasses
from typing import Any

from ...common.errors import UserError
from .base import Objective
from .dpo import Preference
from .sft import Supervised

OBJECTIVES: dict[str, Any] = {"sft": Supervised, "dpo": Preference}

__all__ = ["OBJECTIVES", "Objective", "objective_named"]


def objective_named(name: str, settings: object) -> Objective:
    """With the attributes of `settings` that it has fields for."""
    if name not in OBJECTIVES:
        raise UserError(f"There is no objective {name!r}; use {' or '.join(OBJECTIVES)}")
    return OBJECTIVES[name](*(getattr(settings, field.name) for field in dataclasses.fields(OBJECTIVES[name])))
