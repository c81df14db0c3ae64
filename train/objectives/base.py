"""What an objective is: a function of each token's loss, which knows nothing of what is being trained."""

from typing import Any, ClassVar, Protocol

from ..data import TrainingBatch


class Objective(Protocol):
    """Its *units* are what its figures are means over, such as tokens or pairs. No unit spans two sequences.

    It is a frozen dataclass, whose fields are options of `Recipe`.
    """

    names: ClassVar[tuple[str, ...]]  # Of its figures, with `loss` first. For the others, more is better.
    main_figure: ClassVar[str | None]  # The one that tells whether it worked, or None if answers do.
    sides: ClassVar[int]  # The examples that a row of data gives to a unit.
    uses_reference: ClassVar[bool]  # Whether it needs the losses of the model as it was before any training.

    def units(self, batch: TrainingBatch) -> Any:
        """[rows, U]: 1 for each unit, and 0 where there is none."""
        ...

    def figures(self, losses: Any, reference: Any, batch: TrainingBatch) -> dict[str, Any]:
        """Each [rows, U], and 0 where there is no unit. Both arguments are [rows, length], and 0 off the targets."""
        ...
