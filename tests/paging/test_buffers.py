"""The way that an accelerator's arrays are filled, run on the CPU."""

import jax
import numpy as np
import pytest
from jax._src.test_util import count_jit_and_pmap_lowerings

from pagedmoe.paging.pools.buffers import Memories, Piece, assemble_on_device, cut_piece


@pytest.mark.parametrize("memory", Memories._fields)
def test_pieces_of_several_shapes_make_the_array_and_a_second_start_lowers_nothing(memory):
    sharding = getattr(Memories.of(jax.devices()[0]), memory)

    def assert_assembled(seed):
        values = np.random.default_rng(seed).integers(2**16, size=(3, 7, 5), dtype=np.uint16)
        spec = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)
        array = assemble_on_device(spec, cut_piece(Piece((0, 0, 0), values), 30))
        assert array.sharding == sharding
        np.testing.assert_array_equal(array, values)

    assert_assembled(0)
    with count_jit_and_pmap_lowerings() as lowerings:
        assert_assembled(1)
    assert lowerings() == 0
