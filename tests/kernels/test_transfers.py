"""The kernel table's count of what a Pallas kernel moves, against sums made by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernel_figures.transfers import count_transfers
from pagedmoe.kernels.expert_ffn.groups import group_by_expert
from pagedmoe.kernels.expert_ffn.routed import start_ffn
from pagedmoe.kernels.numerics import SILU
from pagedmoe.kernels.plans import Plan
from support import gpu

WIDTH, HIDDEN, ROWS = 64, 128, 16
SIZES, BLOCKS = [17, 0, 2], 3  # Rows for each expert. The first has two blocks, and is read for each.
EXPERT = 3 * WIDTH * HIDDEN


def moved(form, backend):
    """In bfloat16 values."""

    def run(x, weights, table, groups):
        compute, out = start_ffn(x, groups, Plan(form, ROWS), SILU, backend)
        return compute(weights, table, out)

    experts = np.arange(len(SIZES), dtype=np.int32)
    indices = experts, group_by_expert(np.repeat(experts, SIZES)[:, None], len(SIZES), ROWS)
    arrays = [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in ((sum(SIZES), HIDDEN), (len(SIZES), 3, WIDTH, HIDDEN))]
    counts = count_transfers(jax.make_jaxpr(run)(*arrays, *indices), [None, None, *jax.tree.leaves(indices)])
    return sum(count.bytes_moved for count in counts) / 2


@pytest.mark.parametrize("backend", [gpu.GPU, gpu.AMPERE], ids=["hopper", "ampere"])
def test_a_gpus_weights_real_rows_and_whole_blocks_of_results_are_counted(backend):
    fused = BLOCKS * EXPERT + sum(SIZES) * HIDDEN + BLOCKS * ROWS * HIDDEN
    assert moved("fused", backend) == fused
    assert moved("split", backend) == fused + BLOCKS * ROWS * WIDTH + sum(SIZES) * WIDTH
