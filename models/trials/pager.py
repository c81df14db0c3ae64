"""The pager on this device: a few steps through a small cache must give the bits of resident experts."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels import routing
from ...kernels.backend import COMPILER_OPTIONS, Backend
from ...kernels.expert_ffn.groups import Groups, Mixing, group_by_expert
from ...kernels.expert_ffn.routed import choose_plan, plain_plan, start_grouped
from ...kernels.plans import skewed_routing
from ...paging.budget import Demand, MemoryPlan
from ...paging.policies.base import Usage
from ...paging.store import FEW_TOKENS, Need, PagedExperts, fill_store, store_spec
from ..architecture import Architecture
from ..network.biases import ExpertBiases
from ..step.shifted import Shifting, start_shifted
from .arrays import STREAMS, Random, Rig, draw, values_of
from .routed import expert_layer

LAYERS, STEPS = 2, 3


class PagerCase(NamedTuple):
    architecture: Architecture
    tokens: int = STREAMS
    shifted: bool = False  # The experts have biases, and so take the kernels that adapters do.
    name: str = "pager"

    @property
    def shape(self) -> str:
        experts = self.architecture.routing_sizes[1]
        return f"{STEPS} steps of {self.tokens} tokens, a quarter of {experts} experts resident"


def pager_cases(architecture: Architecture, backend: Backend, shifted: bool = False) -> list[PagerCase]:
    """A decode step, and a prefill if a GPU's kernels would halve its waves."""
    (*_, top_k), tokens = architecture.routing_sizes, 2 * FEW_TOKENS
    halves = backend.miss_copy == "kernel" and routing.has_kernel(tokens * top_k, backend, shifted)
    return [PagerCase(architecture, size, shifted) for size in (STREAMS, *[tokens] * halves)]


def run_pager(case: PagerCase, rig: Rig) -> tuple[float, float]:
    """The share of the results' values that paging changes, and the seconds of a paged layer.

    A layer has slots for a quarter of its experts, so a step takes several waves and the next one evicts.
    """
    architecture, tokens, moe, backend = case.architecture, case.tokens, case.architecture.moe, rig.backend
    assert moe is not None
    own, activation = expert_layer(architecture, tokens), architecture.activation
    plan = plain_plan(own, backend) if case.shifted else choose_plan(own, rig.dtype, backend)
    weights = Random((LAYERS * moe.experts, 3, moe.width, architecture.hidden), architecture.hidden**-0.5, stored=True)
    experts = values_of(weights, rig, np.random.default_rng(1))
    ids = np.stack([skewed_routing(tokens, moe.top_k, moe.experts, seed) for seed in range(STEPS * LAYERS)])
    visits = draw(
        (np.arange(len(ids), dtype=np.int32) % LAYERS, ids, Random((len(ids), tokens, architecture.hidden))), rig
    )

    def start(x: jax.Array, groups: Groups) -> Mixing:
        gates = jnp.ones(groups.pair_rows.shape)
        if not case.shifted:
            return start_grouped(x, groups, gates, plan, activation, backend)
        bias = jnp.resize(x, (moe.experts, moe.width))
        shifting = Shifting(None, ExpertBiases(bias, -bias))
        return start_shifted(x, groups, gates, shifting, moe.width, activation, backend)

    @jax.jit(donate_argnums=1, compiler_options=COMPILER_OPTIONS)
    def run(store: Any, cache: Any, visits: Any) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        def visit(cache: Any, inputs: Any) -> tuple[Any, tuple[jax.Array, jax.Array]]:
            layer, ids, x = inputs
            groups, work = group_by_expert(ids, moe.experts, plan.block_rows), None
            if routing.has_kernel(ids.size, backend, case.shifted):
                choices, sizes = routing.Choices(ids, ids), jnp.zeros((LAYERS, moe.experts), jnp.int32)
                work = routing.route(choices, jnp.int32(tokens), layer, sizes, plan.block_rows, backend).work
            compute, results, finish = start(x, groups)
            need = Need(layer, Usage(ids, groups.sizes, jnp.zeros((tokens, moe.experts))), work)
            results, cache, misses = store.run(cache, need, compute, results, backend)
            return cache, (finish(results), misses)

        return jax.lax.scan(visit, cache, visits)

    def attempt(slots: int, paged: bool) -> tuple[np.ndarray, float]:
        memory = MemoryPlan(Demand(LAYERS, moe.experts, experts[0].nbytes, 0), slots, paged)
        store = fill_store(store_spec(experts.shape[1:], experts.dtype, memory, rig.memories), experts, backend)
        cache = store.new_cache(memory) if isinstance(store, PagedExperts) else None
        program = run.lower(store, cache, visits).compile()
        began = time.perf_counter()
        results, misses = jax.device_get(program(store, cache, visits)[1])
        if paged and not misses.all():
            raise RuntimeError("a step that needs more experts than there are slots copied none")
        return results, (time.perf_counter() - began) / len(ids)

    expected, _ = attempt(len(experts), paged=False)
    actual, seconds = attempt(LAYERS * max(moe.experts // 4, 1), paged=True)
    return float((actual != expected).mean()), seconds
