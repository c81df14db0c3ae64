"""What the GPU kernels share: launching, and tiles of shared memory.

A thread block is one warpgroup, which issues its own loads. Two or more blocks share an SM wherever their tiles fit,
so that one block's matmuls cover another's softmax or epilogue. A long prefill on Hopper has a `Team` instead.

A tiled TMA copy must start at a multiple of its tiling: 8 rows, and the swizzle's width in columns. Neither the
compiler nor the interpreter checks a dynamic start, and the hardware answers a wrong one with zeros.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..chips import H100, Chip
from ..work import Part
from .inline import TILE_ROWS as TILE_ROWS
from .inline import Ref as Ref
from .inline import tile_transforms

type Index = jax.Array | int

SMS = H100.cores  # For kernels that only copy. It only sizes their grids: any other count gives the same values.
WGMMA_ROWS = 64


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


def as_operand(size: Any) -> Any:
    """A list's size or `Part`, as a kernel takes it."""
    return jax.tree.map(jnp.atleast_1d, size)


def listed_items(size: Any) -> tuple[Index, jax.Array]:
    """The first item and their count, from references to `as_operand`."""
    if not isinstance(size, Part):
        return 0, size[0]
    first = size.bounds[size.number[0]]
    return first, size.bounds[size.number[0] + 1] - first


def smem_tile(*shape: int, swizzle_columns: int | None = None, dtype: DTypeLike = jnp.bfloat16) -> Any:
    """Shared memory for matrices, by default with the widest swizzle that divides their rows."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle_columns = swizzle_columns or math.gcd(shape[-1], 128 // itemsize)
    return plgpu.SMEM(shape, dtype, transforms=tile_transforms(swizzle_columns, itemsize))


def for_wgmma(chip: Chip, swizzle_columns: int) -> int | None:
    """`wgmma` needs one swizzle for both operands, no wider than the axis summed over. `mma.sync` takes any."""
    return swizzle_columns if chip.hopper else None


def count_stages(chip: Chip, fixed_bytes: int, stage_bytes: int, most: int = 4) -> int:
    """As many as let two thread blocks share an SM if that is at least two, else as many as fit."""
    sharing = (chip.tile_bytes(2) - fixed_bytes) // stage_bytes
    return min(sharing if sharing >= 2 else (chip.tile_bytes(1) - fixed_bytes) // stage_bytes, most)


def launch(
    body: Callable[..., None],
    name: str,
    grid: dict[str, int],
    out_type: Any = (),
    scratch: Sequence[Any] = (),
    warpgroups: int = 1,
) -> Callable[..., Any]:
    """The kernel `pagedmoe_<name>`. `body` takes references to the inputs, the outputs and the scratch."""
    team: dict[str, Any] = {"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=f"pagedmoe_{name}",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        **team,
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
