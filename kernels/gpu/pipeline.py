"""Tiles on their way through a GPU's shared memory, and their products.

Hopper loads with TMA, which signals a barrier, and multiplies with `wgmma`, which reads shared memory and runs on in
the background. Earlier GPUs load with `cp.async`, in groups, and multiply registers with `mma.sync`. Rows are gathered
with `cp.async` on both. The kernels are written once, over this module.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..chips import Chip
from .common import Index, Ref, rem
from .compat import store
from .inline import await_groups, copy_layout, end_group, meet, start_copy

MMA_DEPTH = 16
TEAM = 3  # Warpgroups, of which each thread can then have 168 registers.

type Add = Callable[[Any, Ref, Ref], Any]


class Load(NamedTuple):
    source: Ref
    tile: Ref
    rows: jax.Array | None = None  # To gather, from `load_row_numbers`.


def barriers(chip: Chip, loads: int, stages: int = 1) -> Any:
    """Scratch for a `Pipeline`, or for `load_tiles`, with so many `loads` a step that are no gathers."""
    return plgpu.Barrier(num_arrivals=loads, num_barriers=stages) if chip.hopper else None


class Team(NamedTuple):
    """On Hopper, warpgroups with 64 rows each that multiply by the same tiles, which only the first of them loads."""

    spent: Ref  # For each stage, a barrier at which all say that they have done with it.
    together: Ref

    @staticmethod
    def scratch(warpgroups: int, stages: int) -> Any:
        """Becomes a `Team`, or None for a warpgroup that works alone."""
        barriers = (plgpu.Barrier(num_arrivals=warpgroups, num_barriers=count) for count in (stages, 1))
        return Team(*barriers) if warpgroups > 1 else None

    def meet(self) -> None:
        plgpu.barrier_arrive(self.together.at[0])
        plgpu.barrier_wait(self.together.at[0])


def own_warpgroup(team: Team | None) -> Index:
    return 0 if team is None else lax.axis_index("warpgroup")


def _start(loads: Sequence[Load], barriers: Ref | None, stage: Index) -> None:
    if barriers is None or any(load.rows is not None for load in loads):
        meet()  # Another warp may still read what these overwrite.
    for source, tile, rows in loads:
        if barriers is None or rows is not None:
            start_copy(source, tile, rows)
        else:
            plgpu.copy_gmem_to_smem(source, tile, barriers.at[stage])


def load_tiles(
    loads: Sequence[Load], barrier: Ref | None, meanwhile: Callable[[], None] = lambda: None, own: Index = 0
) -> None:
    """Loads whole tiles and waits for them, at barrier `own`. `meanwhile` may start a pipeline."""
    _start(loads, barrier, own)
    meanwhile()
    if barrier is not None:
        plgpu.barrier_wait(barrier.at[own])
        return
    end_group()
    await_groups(0)
    meet()


def send_tiles(chip: Chip, tiles: Sequence[Ref], destinations: Sequence[Ref]) -> None:
    """Copies the top rows of each tile to global memory. On return the tiles are free again."""
    publish_tiles(chip)
    for tile, destination in zip(tiles, destinations, strict=True):
        start_send(chip, tile.at[: destination.shape[0]], destination)
    await_sends(chip)


def send_back(loads: Sequence[Load]) -> None:
    """Copies tiles that are published the other way, with TMA. On return they are free again."""
    for destination, tile, _ in loads:
        plgpu.copy_smem_to_gmem(tile, destination)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def publish_tiles(chip: Chip) -> None:
    """Lets TMA and `wgmma` see what threads have written to shared memory."""
    if chip.hopper:
        plgpu.commit_smem()


def start_send(chip: Chip, tile: Ref, destination: Ref) -> None:
    if chip.hopper:
        plgpu.copy_smem_to_gmem(tile, destination)
    else:
        store(destination, plgpu.load(tile, layout=copy_layout(tile), optimized=False))


def await_sends(chip: Chip) -> None:
    if chip.hopper:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Steps that each compute on one stage of shared memory, while the loads of later steps are in flight.

    After `start`, calls of `fold` must take every step once, in order. The barriers can then serve another pipeline.

    Attributes:
      steps: How many; there may be none.
      stages: Of shared memory.
      barriers: From `barriers`.
      loads: From a step and its stage to what it needs.
      gathers: Whether any load has `rows`.
      lag: On Hopper, lets a step's wgmma run on into the next step. It needs two stages, unless there is one step.
      team: Shares the loads that are no gathers. It must meet before its barriers serve another pipeline.
      lends: Leaves the last stage of each `fold` free for the caller's own use, until it calls `resume`.
    """

    steps: Index
    stages: int
    barriers: Ref | None
    loads: Callable[[jax.Array, jax.Array], Sequence[Load]]
    gathers: bool = False
    lag: bool = False
    team: Team | None = None
    lends: bool = False

    def __post_init__(self) -> None:
        if self.stages < 1:  # The compiler would accept it, and the kernel would read and write past its tiles.
            raise ValueError("The kernel's tiles leave this GPU no shared memory for a stage")

    @property
    def _lag(self) -> int:
        return int(self.lag and self.barriers is not None)

    @property
    def _grouped(self) -> bool:
        return self.gathers or self.barriers is None

    def _fetch(self, step: jax.Array, wanted: Any, refill: bool = False) -> None:
        stage = rem(step, self.stages)

        @pl.when(wanted)
        def _() -> None:
            loads, team = self.loads(step, stage), self.team
            if team is None:
                return _start(loads, self.barriers, stage)
            if refill:
                plgpu.barrier_arrive(team.spent.at[stage])
            _start([load for load in loads if load.rows is not None], self.barriers, stage)

            @pl.when(own_warpgroup(team) == 0)
            def _() -> None:
                if refill:
                    plgpu.barrier_wait(team.spent.at[stage])
                _start([load for load in loads if load.rows is None], self.barriers, stage)

        if self._grouped:
            end_group()  # Even an empty one, so that a step's group is always the same number from the last.

    def start(self) -> None:
        pl.loop(0, self.stages)(lambda step: self._fetch(step, step < self.steps))

    def fold[Carry](
        self, compute: Callable[[jax.Array, jax.Array, Carry], Carry], carry: Carry, first: Index, count: Index
    ) -> Carry:
        """Folds `compute(step - first, stage, carry)` over `count` steps."""
        lag = self._lag

        def run_step(index: jax.Array, carry: Carry) -> Carry:
            step = first + index
            stage = rem(step, self.stages)
            if self._grouped:
                await_groups(max(self.stages - 1 - lag, 0))
                meet() if self.barriers is None else plgpu.commit_smem()
            if self.barriers is not None:
                plgpu.barrier_wait(self.barriers.at[stage])
            carry = compute(index, stage, carry)
            ahead = step - lag + self.stages
            wanted = (step >= lag) & (ahead < self.steps)
            self._fetch(ahead, wanted & (index < count - 1) if self.lends and not lag else wanted, refill=True)
            return carry

        carry = lax.fori_loop(0, count, run_step, carry)
        if lag:
            plgpu.wgmma_wait(0)  # What follows may overwrite the stages.
        return carry

    def resume(self, last: jax.Array) -> None:
        """Takes back the stage of step `last`. With a lag, the next step refills it anyway."""
        if not self._lag:
            self._fetch(last + self.stages, last + self.stages < self.steps, refill=True)


def mma(total: jax.Array, a: Ref | jax.Array, b: Ref) -> jax.Array:
    """`total + a @ b` before Hopper. Either reference may be transposed; `a` may be a value or in global memory."""
    warps = next(count for count in (4, 2, 1) if len(total) % (16 * count) == 0)
    left, right = (layout(b.dtype, m_warps=warps) for layout in (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS))
    a = a if isinstance(a, jax.Array) else plgpu.load(a, layout=left, optimized=False)
    return plgpu.mma(total, a, plgpu.load(b, layout=right, optimized=False))


def sum_products(chip: Chip, shape: tuple[int, int], fold: Callable[[Add, Any], Any]) -> jax.Array:
    """The float32 sum of `a @ b` over the calls `total = add(total, a, b)` that `fold(add, total)` makes.

    It makes them in a `Pipeline` with `lag`, and returns the last total.
    """
    if not chip.hopper:
        return fold(mma, jnp.zeros(shape, jnp.float32))

    def in_accumulator(accumulator: Ref) -> jax.Array:
        def add(_: None, a: Ref, b: Ref) -> None:
            plgpu.wgmma(accumulator, a, b)
            plgpu.wgmma_wait(1)

        fold(add, None)
        return accumulator[...]

    return pl.run_scoped(in_accumulator, plgpu.ACC(shape, jnp.float32))
