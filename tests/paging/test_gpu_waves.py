"""The pager's GPU kernel must decide as its XLA form does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.kernels import routing
from pagedmoe.kernels.gpu import threads
from pagedmoe.paging.gpu.policies import in_kernel
from pagedmoe.paging.gpu.waves import plan_waves
from pagedmoe.paging.policies.base import Usage
from pagedmoe.paging.policies.lru import LeastRecentlyUsed
from pagedmoe.paging.policies.static import Static
from pagedmoe.paging.policies.successors import Successors
from pagedmoe.paging.slots import SlotCache, run_waves
from support.gpu import GPU
from support.gpu_threads import in_step
from support.policies import Perverse

LAYERS, EXPERTS, TOP_K = 2, 12, 3


def routed(logits, real, layer):
    """Some tokens' later choices are another device's, as on a mesh."""
    ids, gates = routing.choose(routing.Softmax(logits, TOP_K, True))
    choices = routing.Choices(jnp.where(gates < 0.15, EXPERTS, ids), gates)
    found = routing.route(choices, real, layer, jnp.zeros((LAYERS, EXPERTS), int), 2, GPU)
    return Usage(found.choices.expert_ids, found.groups.sizes, logits), found.work


def random_steps(tokens, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield rng.normal(size=(tokens, EXPERTS)).astype(np.float32), rng.integers(tokens + 1), rng.integers(LAYERS)


@pytest.mark.parametrize(
    ("policy", "tokens", "quotas", "halved"),
    [(LeastRecentlyUsed(), 4, (5, 4), True), (Static(), 1, (3, 2), False), (Perverse(), 4, (1, 12), True)],
    ids=lambda value: type(value).__name__,
)
def test_waves_copy_what_xla_copies_and_compute_each_block_once_with_its_own_expert(policy, tokens, quotas, halved):
    @jax.jit
    def both(cache, logits, real, layer):
        usage, work = routed(logits, real, layer)
        state = policy.observe(cache.layer_state(layer), usage)
        planning = cache.owners[layer], cache.quotas[layer], min(quotas), usage, lambda: policy.priority(state)
        _, owners, misses = run_waves(*planning, lambda *_: None, None, branch=True)
        expected = cache.with_layer_state(layer, state)._replace(owners=cache.owners.at[layer].set(owners))
        return *plan_waves(cache, layer, usage, work, policy, min(quotas), halved), work, expected, misses

    cache = SlotCache(None, np.full((LAYERS, EXPERTS), -1, np.int32), np.int32(quotas), policy.init(LAYERS, EXPERTS))
    slots, overlaps = np.full(sum(quotas), -1), 0
    for step in random_steps(tokens, 16):
        with in_step():
            waves, cache, work, expected, its_misses = jax.device_get(both(cache, *step))
        copies, planned, origins, first, misses = waves
        jax.tree.map(np.testing.assert_array_equal, cache, expected)
        assert misses == its_misses == copies.size[-1]
        hits, arrivals = (planned.slots[slice(*first[part : part + 2])] for part in range(2))
        assert set(arrivals) == set(copies.targets[: copies.size[1]]) and not set(hits) & set(arrivals)
        assert (first[0], first[2]) == (0, planned.size[1])
        seen = []
        for turn in range(len(planned.size) - 1):
            own, items = (slice(*bounds[turn : turn + 2]) for bounds in (copies.size, planned.size))
            if halved and turn:  # The next turn's copies run beside this one's products.
                ahead = set(copies.targets[slice(*copies.size[turn + 1 : turn + 3])])
                assert not ahead & set(planned.slots[items])
                overlaps += bool(ahead) and items.stop > items.start
            slots[copies.targets[own]] = copies.sources[own]
            seen += zip(planned.blocks[items], slots[planned.slots[items]], strict=True)
        assert [expert for _, expert in seen] == origins[: work.size].tolist()
        assert sorted(seen) == list(zip(work.blocks, work.slots, strict=True))[: work.size]
    assert overlaps >= 8 * (halved and min(quotas) > 1)


def test_the_default_policy_keeps_its_history_and_votes_as_in_xla():
    policy = Successors(history=10, intake=3)
    form = in_kernel(policy)

    def body(block, inputs, state, priority, memory):
        form.observe(policy, block, state, inputs[0][0], memory, inputs[1])
        form.prioritise(policy, block, state, inputs[0][0], memory, priority)

    @jax.jit
    def both(cache, logits, real, layer):
        usage, _ = routed(logits, real, layer)
        state = policy.observe(cache.layer_state(layer), usage)
        shapes = {"outputs": threads.floats(EXPERTS), "shared": form.memory(policy)}
        ours = threads.run(body, "policy", (layer, usage), updated=cache.policy_state, **shapes)
        return ours, (cache.with_layer_state(layer, state).policy_state, policy.priority(state))

    state = policy.init(LAYERS, EXPERTS)
    for step in random_steps(4, 20):
        with in_step():
            ours, expected = both(SlotCache(None, None, None, state), *step)
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6), ours, expected)
        state = ours[0]
