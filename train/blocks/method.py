"""Tuning by blocks, as far as shapes tell: what it trains, and what that takes."""

import statistics

from ...models.deployment import Outline
from ...models.model import Model
from ...models.parallel.layout import Layout
from ...models.parallel.spreading import device_bytes
from ...models.tuned.files import Unit
from ..job import TrainingJob
from ..tuner import Effort, Method, Program, Sizes, Tuner
from .units import EMBEDDING, HEAD, Block, blocks_of, kinds_of


class BlockMethod(Method):
    size_flags = "--block_layers"

    @property
    def _blocks(self) -> list[Block]:
        return blocks_of(self.architecture, self.recipe.block_layers)

    def summary(self) -> str:
        kinds, blocks = kinds_of(self.architecture), self._blocks
        parameters, steps = sum(kind.size for kind in kinds.values()), self.recipe.block_steps
        line = f"blocks    {parameters:,} parameters in {len(blocks)} blocks, with turns of {steps} step"
        line += "s" * (steps > 1)
        if 0 < self.recipe.steps <= (len(blocks) - 1) * steps:
            fix = "a lower --block_steps" if self.recipe.steps >= len(blocks) else "more steps or more --block_layers"
            line += f"; the run ends within the first {-(-self.recipe.steps // steps)}, so consider {fix}"
        return line

    def expert_ranks(self, layout: Layout) -> set[int]:
        return {layout.local.moe.width} if layout.local.moe else set()

    def sizes(self, outline: Outline, passes: int) -> Sizes:
        block, units = self._block_bytes(outline.layout), self._unit_bytes(outline.layout)
        # A unit's are added to those of earlier passes. On a mesh they are made in chunks, and put in order.
        gradients = block + max(units.values()) * ((passes > 1) + 2 * (outline.mesh.devices > 1))
        # Only a GPU's compiler is known to sum the head's gradient in place. Elsewhere the head's turn holds a fifth
        # array beside its weights, gradient and two moments, which may fit in the room of the largest block's four.
        if outline.backend.platform != "gpu":
            gradients += max(5 * units.get(HEAD, units[EMBEDDING]) - 4 * block, 0)
        return Sizes(block, gradients, 0)

    def effort(self) -> Effort:
        """Over a turn of every block."""
        kinds, layers = kinds_of(self.architecture), len(self.architecture.layers)
        learnt = [sum(isinstance(unit, int) for unit in block.units) for block in self._blocks]
        passed = statistics.mean(block.passed for block in self._blocks)
        head = statistics.mean(kinds[block.units[0]].gives_logits for block in self._blocks)
        return Effort((passed + statistics.mean(learnt)) / layers, statistics.mean(learnt) / layers, head, {})

    def programs(self, model: Model, length: int) -> list[Program]:
        from .programs import Lowering  # Optax takes a second to import.

        lowering, block = Lowering(model, self.recipe, length), self._block_bytes(model.layout)
        ranks, plan = model.mesh.ranks, model.plan
        summed = block * (self.recipe.micro_rows(length, ranks) < self.recipe.rank_rows(ranks))
        frozen = plan.demand.weights + plan.slots * plan.demand.expert_bytes
        programs = [Program(lowering.descend, 3 * block + summed)]
        for kind in dict.fromkeys(kinds_of(self.architecture).values()):
            own, unit = lowering.unit(kind), kind.device_bytes(model.layout)
            held = kind.parameters(model.decoder)
            others = frozen - device_bytes(held, model.mesh, {path: x.parts for path, x in held.items()})
            programs += [
                Program(own.take, 3 * block),
                Program(own.learn, 3 * block + (summed or block - unit)),
                Program(own.update, frozen + 4 * (block - unit)),
                Program(own.place, others + 4 * block - 2 * unit),
            ]
        return programs

    def tuner(self, job: TrainingJob, described: Model) -> Tuner:
        from .tuner import BlockTuner

        return BlockTuner(job, described)

    def _unit_bytes(self, layout: Layout) -> dict[Unit, int]:
        return {unit: kind.device_bytes(layout) for unit, kind in kinds_of(self.architecture).items()}

    def _block_bytes(self, layout: Layout) -> int:
        units = self._unit_bytes(layout)
        return max(sum(units[unit] for unit in block.units) for block in self._blocks)
