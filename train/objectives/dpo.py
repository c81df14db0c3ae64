"""Direct preference optimisation (Rafailov et al., 2023), as TRL's sigmoid loss."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ..data import TrainingBatch


@dataclasses.dataclass(frozen=True)
class Preference:
    """An answer's *reward* is beta times the log of how much likelier it has become than under the reference."""

    dpo_beta: float

    names: ClassVar[tuple[str, ...]] = ("loss", "accuracy", "margin", "chosen_reward")
    main_figure: ClassVar[str | None] = "accuracy"
    sides: ClassVar[int] = 2
    uses_reference: ClassVar[bool] = True

    def units(self, batch: TrainingBatch) -> Any:
        return (_by_pair(batch.weights, batch)[0] > 0).astype(jnp.float32)

    def figures(self, losses: Any, reference: Any, batch: TrainingBatch) -> dict[str, Any]:
        chosen, rejected = _by_pair(self.dpo_beta * (reference - losses), batch)
        margin = chosen - rejected
        accuracy = (1 + jnp.sign(margin)) / 2  # A tie counts half, so an untrained adapter is at chance.
        figures = zip(self.names, (-jax.nn.log_sigmoid(margin), accuracy, margin, chosen), strict=True)
        return {name: values * self.units(batch) for name, values in figures}


def _by_pair(values: Any, batch: TrainingBatch) -> tuple[jax.Array, jax.Array]:
    """Sums [rows, pairs] over each side. A scatter would add in any order on a GPU, and a resume would differ."""
    segments = 1 + jnp.arange(2 * (batch.segment_ids.shape[1] // 4))  # An example has at least two tokens.
    sums = jnp.where(batch.segment_ids[:, None, :] == segments[:, None], values[:, None, :], 0).sum(2)
    return sums[:, ::2], sums[:, 1::2]
