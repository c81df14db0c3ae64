"""The pager's index arithmetic against plain Python, and its effect on a model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.kernels.backend import Backend
from pagedmoe.paging.budget import Demand, MemoryPlan
from pagedmoe.paging.policies.base import Usage
from pagedmoe.paging.policies.lru import LeastRecentlyUsed
from pagedmoe.paging.policies.static import Static
from pagedmoe.paging.pools.buffers import Memories
from pagedmoe.paging.store import Need, fill_store, store_spec
from support.policies import Perverse
from support.stepping import Stepper, load, prefill_then_decode
from support.tiny import PROMPT, write_tiny_model

LAYERS, EXPERTS, BACKEND = 2, 6, Backend("xla", "cpu")
FIXED_WAVES = Backend("xla", "gpu")  # Its control flow runs on a CPU too.
LRU = LeastRecentlyUsed()


@functools.cache
def numbered_store(slots, policy=LRU):
    """An expert's one weight is its number in the pool."""
    plan, memories = MemoryPlan(Demand(LAYERS, EXPERTS, 4, 0), slots, paged=True), Memories.of(jax.devices()[0])
    experts = np.arange(LAYERS * EXPERTS, dtype=np.float32).reshape(-1, 1, 1, 1)
    store = fill_store(store_spec((1, 1, 1), experts.dtype, plan, memories, policy), experts, BACKEND)
    return store, store.new_cache(plan), plan.quotas


@jax.jit(static_argnums=4)
def visit(store, cache, layer, expert_ids, backend=BACKEND):
    def compute(weights, table, seen):
        return seen + jnp.where(table >= 0, 100 + weights[table].ravel(), 0)

    usage = Usage(
        expert_ids, (expert_ids.reshape(-1, 1) == jnp.arange(EXPERTS)).sum(0), jnp.zeros((len(expert_ids), EXPERTS))
    )
    return store.run(cache, Need(layer, usage), compute, jnp.zeros(EXPERTS), backend)


def steps(tokens):
    return st.lists(
        st.tuples(st.integers(0, LAYERS - 1), st.lists(st.integers(0, EXPERTS), min_size=tokens, max_size=tokens))
    )


@pytest.mark.parametrize(
    ("slots", "policy", "backend"),
    [(2, LRU, FIXED_WAVES), (7, LRU, BACKEND), (5, Perverse(), BACKEND), (5, Perverse(), FIXED_WAVES)],
)
@given(steps(tokens=5))
def test_each_needed_expert_is_computed_once_with_its_own_weights(slots, policy, backend, steps):
    store, cache, quotas = numbered_store(slots, policy)
    for layer, ids in steps:
        needed, before = set(ids) - {EXPERTS}, np.asarray(cache.owners)
        seen, cache, misses = visit(store, cache, layer, np.array(ids, np.int32)[:, None], backend)
        assert seen.tolist() == [100 + layer * EXPERTS + e if e in needed else 0 for e in range(EXPERTS)]
        assert misses == len(needed - set(before[layer]))
        assert (cache.owners[layer, quotas[layer] :] == -1).all()
        assert (cache.owners[1 - layer] == before[1 - layer]).all()


@given(steps(tokens=1))
def test_the_least_recently_used_expert_is_evicted(steps):
    store, cache, quotas = numbered_store(7)
    recent = [[] for _ in range(LAYERS)]
    for layer, (expert,) in steps:
        _, cache, _ = visit(store, cache, layer, np.array([[expert]], np.int32))
        if expert < EXPERTS:
            recent[layer] = [expert, *(other for other in recent[layer] if other != expert)][: quotas[layer]]
        assert set(cache.owners[layer].tolist()) - {-1} == set(recent[layer])


def test_a_prefill_leaves_the_best_experts_in_their_slots():
    store, cache, _ = numbered_store(7, Static())
    for ids in ([0, 1, 2, 6, 6, 6], [0, 1, 2, 3, 4, 5]):
        _, cache, misses = visit(store, cache, 1, np.array(ids, np.int32)[:, None])
    assert misses == 3
    assert set(cache.owners[1].tolist()) == {-1, 0, 3, 4}


@pytest.mark.parametrize(
    ("name", "dtype", "policy"),
    [
        ("granite", "bfloat16", "successors"),
        ("kernel_sized", "bfloat16", "lru"),
        ("mixtral", "float32", "support.policies:Perverse"),
    ],
)
@pytest.mark.slow
def test_logits_are_identical_with_one_slot_in_a_layer(name, dtype, policy, tmp_path, request):
    if dtype == "bfloat16":
        request.getfixturevalue("optimised")
    folder = write_tiny_model(tmp_path, name)
    resident = load(folder, dtype=dtype)
    paged = load(folder, dtype=dtype, resident_experts=1 / resident.architecture.moe.experts, paging_policy=policy)
    assert set(paged.plan.quotas) == {1}
    assert (paged.experts.policy == Perverse()) == policy.endswith("Perverse")
    assert paged.experts.pool.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(prefill_then_decode(paged, PROMPT), prefill_then_decode(resident, PROMPT))

    cold = Stepper(paged)
    cold.feed(PROMPT[:16])
    assert 2 < cold.traffic[0].misses <= paged.experts.pool.shape[0]
