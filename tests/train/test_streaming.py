import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.kernels.backend import Backend
from pagedmoe.paging.budget import Demand, MemoryPlan
from pagedmoe.paging.pools.buffers import Memories
from pagedmoe.paging.store import fill_store, store_spec
from pagedmoe.paging.stream import training as streaming
from support.stepping import load
from support.tiny import write_tiny_model
from support.training import Training


@given(layers=st.integers(2, 60), experts=st.integers(2, 128), share=st.floats(0, 1, exclude_max=True))
def test_kept_experts_and_both_buffers_fit_the_slots(layers, experts, share):
    slots = max(int(share * layers * experts), layers)
    kept, wave = streaming.divide_slots(MemoryPlan(Demand(layers, experts, 1, 0), slots, paged=True))
    assert 0 <= kept < experts and (experts - kept) % wave == 0
    assert kept * layers + 2 * wave <= slots


@pytest.mark.parametrize(
    "backend", [Backend("xla", "cpu"), Backend("xla", "gpu"), Backend("xla", "gpu", "host")], ids=repr
)
@pytest.mark.parametrize("slots", [3, 40])
def test_each_expert_of_the_layer_is_computed_once(backend, slots):
    plan, memories = MemoryPlan(Demand(3, 24, 1, 0), slots, paged=True), Memories.of(jax.devices()[0])
    experts = (np.full((3, 1, 2), number, np.float32) for number in range(72))
    store = fill_store(store_spec((3, 1, 2), np.dtype("f4"), plan, memories), experts, backend)

    def add(weights, table, sums):
        return sums + jnp.where(table >= 0, weights[table, 2, 0, 1], 0)

    run = jax.jit(lambda stream, layer: stream.run(layer, add, jnp.zeros(24), backend))
    kept = jax.jit(lambda store: streaming.copy_kept(store, plan, backend))(store)
    np.testing.assert_array_equal(run(streaming.stream_of(store, plan, kept), 2), np.arange(48, 72))


@pytest.mark.slow
def test_an_expert_is_fetched_once_for_each_pass(tmp_path):
    """Gemma's norm after the experts needs their output in the backward pass, which must not cost a third fetch."""
    fetched = []

    class Counting(np.ndarray):
        def __getitem__(self, index):
            fetched.append(index)
            return np.asarray(self)[index]

    backend = Backend("xla", "cpu", miss_copy="host")
    model = load(write_tiny_model(tmp_path, "gemma4"), backend, resident_experts=0.2)
    model.experts.pool.array = model.experts.pool.array.view(Counting)
    Training(model, ["experts"]).step()
    assert sorted(fetched) == sorted(2 * list(range(4 * 6)))
