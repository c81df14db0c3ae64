"""What the Hopper kernels share: launching, shared-memory tiles, and a pipeline of TMA loads.

A thread block is one warpgroup, which issues its own loads. Two or more blocks share an SM wherever their tiles fit,
so that one block's matmuls cover another's softmax or epilogue.

A tiled TMA copy must start at a multiple of its tiling: 8 rows, and the swizzle's width in columns. Neither the
compiler nor the interpreter checks a dynamic start, and the hardware answers a wrong one with zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

type Ref = Any  # Pallas has no public type for a reference that may have been sliced or transposed.
type Index = jax.Array | int

SMS = 132  # Of an H100 SXM or an H200. It only sizes grids: any other count gives the same values.
WGMMA_ROWS = 64
TILE_ROWS = 8
# Bytes for a block's tiles when it has an SM to itself, and when two share one. The rest of the SM's 228 KiB goes to
# the driver, barriers and reduction scratch.
WHOLE_SMEM = 224 * 1024
HALF_SMEM = 110 * 1024


def unsupported_dtype(dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) == jnp.bfloat16:
        return None
    return f"the GPU kernels multiply bfloat16, not {jnp.dtype(dtype).name}"


def round_up[N: (int, jax.Array)](size: N, multiple: int) -> N:
    return (size + multiple - 1) // multiple * multiple


def div(index: Index, divisor: Index) -> jax.Array:
    """`index // divisor` where neither is negative, without the instructions that mend the sign."""
    return lax.div(jnp.int32(index), jnp.int32(divisor))


def rem(index: Index, divisor: Index) -> jax.Array:
    return lax.rem(jnp.int32(index), jnp.int32(divisor))


def span(index: Index, size: int) -> Any:
    """The `index`th run of `size` places on an axis."""
    return pl.ds(index * size, size)


def smem_tile(*shape: int, swizzle_columns: int = 64, dtype: DTypeLike = jnp.bfloat16) -> Any:
    """Shared memory for matrices, in the layout that TMA writes and wgmma reads."""
    tiling = plgpu.TilingTransform((TILE_ROWS, swizzle_columns))  # pyright: ignore[reportAbstractUsage]
    swizzle_bytes = swizzle_columns * jnp.dtype(dtype).itemsize
    swizzle = plgpu.SwizzleTransform(swizzle_bytes)  # pyright: ignore[reportAbstractUsage]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def count_stages(fixed_bytes: int, stage_bytes: int) -> int:
    """Up to four: as many as let two thread blocks share an SM if that is at least two, else as many as fit."""
    sharing = (HALF_SMEM - fixed_bytes) // stage_bytes
    return min(sharing if sharing >= 2 else (WHOLE_SMEM - fixed_bytes) // stage_bytes, 4)


def launch(
    body: Callable[..., None],
    name: str,
    grid: dict[str, int],
    out_type: Any = (),
    scratch: Sequence[Any] = (),
    **options: Any,
) -> Callable[..., Any]:
    """The kernel `pagedmoe_<name>`. `body` takes references to the inputs, the outputs and the scratch.

    `options` are for the compiler.
    """
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=f"pagedmoe_{name}",
        compiler_params=plgpu.CompilerParams(approx_math=True, **options),
    )


def update(kernel: Callable[..., Any], operands: Sequence[Any], arrays: Sequence[Any]) -> list[jax.Array]:
    """`arrays` after a kernel with no outputs, which takes them after its `operands`, has written them in place."""

    # The decorator makes this one primitive. Otherwise differentiating a scan hoists a reference to a constant out of
    # the loop and fails. `pl.run_state` would do as much, but it refuses an operand in host memory.
    @jax.custom_batching.sequential_vmap
    def run(operands: Sequence[Any], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        refs = [jax.new_ref(array) for array in arrays]
        kernel(*operands, *refs)
        return [jax.freeze(ref) for ref in refs]

    return run(operands, arrays)


def send_tiles(tiles: Sequence[Ref], destinations: Sequence[Ref]) -> None:
    """Copies the top rows of each tile to global memory. On return the tiles are free again."""
    plgpu.commit_smem()
    for tile, destination in zip(tiles, destinations, strict=True):
        plgpu.copy_smem_to_gmem(tile.at[: destination.shape[0]], destination)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def pipeline[Carry](
    steps: Index,
    barriers: Ref,
    loads: Callable[[jax.Array, jax.Array], Sequence[tuple[Ref, Ref]]],
    compute: Callable[[jax.Array, jax.Array, Carry], Carry],
    carry: Carry,
    *,
    lag: int = 0,
    also_await: Ref | None = None,
) -> Carry:
    """Folds `compute(step, stage, carry)` over the steps, while the loads of later steps are in flight.

    Every load is awaited exactly once, so the barriers can serve another pipeline afterwards.

    Args:
      steps: How many; there may be none.
      barriers: One for each stage of shared memory, expecting as many arrivals as a step has loads.
      loads: From a step and its stage to (source, destination) pairs.
      compute: When it returns, nothing may still read the stage of the step `lag` before its own.
      carry: The first carry.
      lag: 1 lets a step's wgmma run on into the next step. It needs two stages, unless there is one step.
      also_await: The barrier of a load that all steps read, awaited once the first steps' loads are on their way.
    """
    (stages,) = barriers.shape

    def fetch(step: jax.Array) -> None:
        stage = rem(step, stages)
        for source, destination in loads(step, stage):
            plgpu.copy_gmem_to_smem(source, destination, barriers.at[stage])

    all_fit = isinstance(steps, int) and steps <= stages

    def run_step(step: jax.Array, carry: Carry) -> Carry:
        stage = rem(step, stages)
        plgpu.barrier_wait(barriers.at[stage])
        carry = compute(step, stage, carry)
        if not all_fit:
            ahead = step - lag + stages
            pl.when((step >= lag) & (ahead < steps))(lambda: fetch(ahead))
        return carry

    pl.loop(0, steps if all_fit else jnp.minimum(steps, stages))(fetch)
    if also_await is not None:
        plgpu.barrier_wait(also_await)
    return lax.fori_loop(0, steps, run_step, carry)
