"""LoRA, as far as shapes tell: what it trains, and what that takes."""

import math
from collections import Counter
from collections.abc import Sequence

from ...models.architecture import Axis
from ...models.deployment import Outline
from ...models.model import Model, tree_bytes
from ...models.parallel.layout import Layout
from ...models.parallel.spreading import device_bytes
from ..job import TrainingJob
from ..tuner import Effort, Method, Program, Sizes, Tuner
from .factors import describe_factors, map_factors, stored_specs


class LoraMethod(Method):
    size_flags = "--expert_rank, --lora_rank"

    def summary(self) -> str:
        names = dict.fromkeys(name for _, name in self.recipe.lora.all_adapted(self.architecture))
        parameters = tree_bytes(describe_factors(self.architecture, self.recipe.lora)) // 4
        return f"adapter   {parameters:,} parameters in {', '.join(names)}"

    def expert_ranks(self, layout: Layout) -> set[int]:
        return {one.rank for one in self.recipe.lora.all_adapted(self.architecture).values() if one.target.experts}

    def sizes(self, outline: Outline, passes: int) -> Sizes:
        described = describe_factors(self.architecture, self.recipe.lora)
        factors = device_bytes(described, outline.mesh, stored_specs(outline.layout, self.recipe.lora))
        # Accumulation keeps a sum too, and a compiler may then round all the factors once, ahead of the passes.
        gradients = factors + (passes > 1) * (factors + factors * outline.dtype.itemsize // 4)
        # A loop over layers copies the factors of one turn out of their stacks, and their gradients in.
        loops = (segment for segment in self.architecture.segments if segment.repeats > 1)
        in_turn = max((len(run) // loop.repeats for loop in loops for run in loop.runs), default=1)
        gradients += 2 * factors * in_turn // len(self.architecture.layers)
        gathered = 2 * tree_bytes(described) if outline.layout.placement else 0  # To put the factors in its order.
        summed, reordered = self._exchanged_bytes(outline.layout)
        joining = max(summed, (outline.mesh.tensor + 1) * reordered)
        return Sizes(factors, gradients + gathered + reordered, factors, joining)

    def _exchanged_bytes(self, layout: Layout) -> tuple[int, int]:
        """On a device: the largest gradient that is summed with others', and all factors that `tensor` reorders."""
        summed, reordered = [0], [0]

        def count(layers: tuple[int, ...], axes: Sequence[Axis]) -> None:
            shape, parts = layout.whole_shape(axes), math.prod(len(cut.starts) for cut in layout.cuts(axes))
            size = 4 * len(layers) * math.prod(shape) // parts
            summed.append(size * (parts < layout.shape.devices))
            reordered.append(size * (layout.shape.tensor > 1 and shape != tuple(axis.size for axis in axes)))

        map_factors(count, self.architecture, self.recipe.lora)
        return max(summed), sum(reordered)

    def effort(self) -> Effort:
        layers = range(len(self.architecture.layers))
        return Effort(
            1, 0, 0, Counter(x for n in layers for x in self.recipe.lora.adapted(self.architecture, n).values())
        )

    def programs(self, model: Model, length: int) -> list[Program]:
        from .tuner import lower_step  # Optax takes a second to import.

        return [Program(lower_step(model, self.recipe, length))]

    def tuner(self, job: TrainingJob, described: Model) -> Tuner:
        from .tuner import LoraTuner

        return LoraTuner(job, described)
