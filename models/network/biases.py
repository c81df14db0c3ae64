"""Experts' biases. They are small, so they stay on every device, and reach the kernels as shifts, as LoRA does."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...kernels.expert_ffn.groups import Groups
from ...kernels.routing import Choices
from ..parallel.layout import Axis, Layout


class ExpertBiases(NamedTuple):
    gate: jax.Array  # [E, F]
    up: jax.Array
    down: jax.Array | None = None  # [E, H]. It is added to the tokens' mixtures, so the kernels get none.

    def own(self, layout: Layout, layer: jax.Array) -> "ExpertBiases":
        """Gate's and up's, of this device's experts and width."""
        width, experts = Axis("width", self.gate.shape[1]), slice(None)
        if (parts := layout.parts("experts")) > 1:
            experts = jnp.asarray(layout.placed_experts)[layer].reshape(parts, -1)[layout.index("experts")]
        return ExpertBiases(*(layout.own_columns(bias.at[experts].get(mode="clip"), width) for bias in self[:2]))

    def shifts(self, groups: Groups, tokens: int) -> list[jax.Array]:
        """Each [B, M, F], with zeros in padding rows."""
        real = groups.row_tokens[..., None] < tokens
        return [jnp.where(real, bias.at[groups.block_experts].get(mode="clip")[:, None], 0) for bias in self[:2]]

    def completed(self, mixed: jax.Array, choices: Choices) -> jax.Array:
        """The mixtures [T, H] with down's biases."""
        assert self.down is not None
        added = (self.down.at[choices.expert_ids].get(mode="clip") * choices.gates[..., None]).sum(1)
        return (mixed + added).astype(mixed.dtype)
