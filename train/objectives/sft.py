"""Supervised fine-tuning: cross-entropy, with equal weight for every target token."""

import dataclasses
from typing import Any, ClassVar

from ..data import TrainingBatch


@dataclasses.dataclass(frozen=True)
class Supervised:
    names: ClassVar[tuple[str, ...]] = ("loss",)
    main_figure: ClassVar[str | None] = None
    sides: ClassVar[int] = 1
    uses_reference: ClassVar[bool] = False

    def units(self, batch: TrainingBatch) -> Any:
        return batch.weights

    def figures(self, losses: Any, reference: Any, batch: TrainingBatch) -> dict[str, Any]:
        return {"loss": losses}
