"""A step's arrays as one."""

import dataclasses

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pagedmoe.serve.step.bundle import Bundle

RANKS = 2
ARRAYS = arrays(
    st.sampled_from([bool, np.int32, np.uint32, np.float32]),
    array_shapes(min_side=0, max_side=3).map(lambda shape: (RANKS * shape[0], *shape[1:])),
)


def described(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, np.asarray(x).tobytes()), tree)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(ARRAYS, min_size=1, max_size=4))
def test_a_rank_opens_its_own_part_of_each_array_with_every_bit(tree):
    bundle = Bundle.of(tree, RANKS)
    assert described(bundle.opened()) == described(tree)
    last = jax.jit(Bundle.opened)(dataclasses.replace(bundle, words=bundle.words[1:]))
    assert described(last) == described([x[len(x) // RANKS :] for x in tree])


def test_what_a_device_bundles_opens_on_the_host():
    tree = {"count": np.int32(-3), "none": None, "scores": np.float32([[-0.0, np.inf]])}
    assert described(jax.device_get(jax.jit(Bundle.of)(tree)).opened()) == described(tree)
