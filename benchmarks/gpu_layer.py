"""Times one layer of experts on this GPU: from the tokens and the router's logits to the tokens' mixtures.

    python benchmarks/gpu_layer.py [MODEL] [TOKENS ...]

The routing follows the power law of vLLM's published times. See docs/reference/gpu-speed.md.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pagedmoe.kernels.backend import COMPILER_OPTIONS, Backend
from pagedmoe.kernels.routing import Softmax, choose
from pagedmoe.models.architecture import Architecture
from pagedmoe.models.machine.hardware import look
from pagedmoe.models.machine.machine import Machine
from pagedmoe.models.network.layers import Routing
from pagedmoe.models.parallel.layout import Layout
from pagedmoe.models.step.experts import start_layer
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.store import ResidentExperts

TOKENS = (1, 16, 64, 256, 512, 1024, 4096)
LAYERS = 16  # In one call, each with its own routing.
STORED = 2  # Layers of weights that they take in turn, so that L2 never holds the next one's.
EXPONENT, CALLS, ROUNDS = 1.01, 16, 5


def power_law_logits(tokens: int, top_k: int, experts: int, rng: np.random.Generator) -> np.ndarray:
    """The experts' shares of the choices are drawn from a bounded power law, and rounded to whole rows."""
    pairs = tokens * top_k
    low, high = (bound ** (1 - EXPONENT) for bound in ((1, 0.8 * tokens) if pairs > experts else (0.01, 2)))
    shares = rng.uniform(high, low, experts) ** (1 / (1 - EXPONENT))
    wanted = shares / shares.sum() * pairs
    sizes = np.minimum(wanted.round(), tokens).astype(int)
    while missing := pairs - sizes.sum():
        owed = np.where(sizes != (tokens if missing > 0 else 0), np.sign(missing) * (wanted - sizes), -np.inf)
        sizes[owed.argmax()] += np.sign(missing)
    logits = np.zeros((tokens, experts), np.float32)
    logits[rng.permutation(tokens)[np.arange(pairs) % tokens], np.repeat(np.arange(experts), sizes)] = 1
    return logits


def random_experts(architecture: Architecture) -> ResidentExperts:
    moe, hidden = architecture.moe, architecture.hidden
    shape = STORED * moe.experts, 3, moe.width, hidden
    draw = jax.jit(lambda: jax.random.normal(jax.random.key(0, impl="rbg"), shape, jnp.bfloat16) * hidden**-0.5)
    return ResidentExperts(draw())


def layers_call(architecture: Architecture, store: Any, tokens: int, backend: Backend) -> tuple[Callable, float]:
    """A call of `LAYERS` layers, and the mean number of experts that one needs."""
    moe, layout, rng = architecture.moe, Layout(architecture), np.random.default_rng(0)
    logits = np.stack([power_law_logits(tokens, moe.top_k, moe.experts, rng) for _ in range(LAYERS)])

    @jax.jit
    def one(store: ResidentExperts, x: jax.Array, sizes: jax.Array, layer: jax.Array, logits: jax.Array) -> Any:
        rule = Softmax(logits, moe.top_k, True)
        started = start_layer(
            x, Routing(*choose(rule), logits, rule), jnp.int32(tokens), layer, sizes, None, layout, backend
        )
        compute, results, finish = started.mixing
        return x + finish(store.run(None, started.need, compute, results, backend)[0]), started.sizes

    def run(store: ResidentExperts, x: jax.Array, logits: list[jax.Array]) -> Any:
        sizes = jnp.zeros((STORED, moe.experts), jnp.int32)
        for layer, own in enumerate(logits):
            x, sizes = one(store, x, sizes, jnp.int32(layer % STORED), own)
        return x

    x = rng.standard_normal((tokens, architecture.hidden), np.float32) / 16  # So that the layers' sum stays small.
    arguments = store, jnp.asarray(x, jnp.bfloat16), list(map(jnp.asarray, logits))
    program = jax.jit(run, compiler_options=COMPILER_OPTIONS).lower(*arguments).compile()
    return partial(program, *arguments), logits.any(1).sum(1).mean()


def layer_seconds(call: Callable) -> float:
    def timed() -> float:
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(CALLS)])
        return (time.perf_counter() - start) / (CALLS * LAYERS)

    timed()
    return statistics.median(timed() for _ in range(ROUNDS))


def main() -> None:
    model, *sizes = sys.argv[1:] or ["qwen3-30b-a3b"]
    architecture, hardware = open_model(model).architecture, look()
    backend, store = Machine.of(hardware).kernels(architecture, jnp.bfloat16), random_experts(architecture)
    print(f"{model}, {backend}, {hardware.device_kind}, JAX {jax.__version__}")
    print("| tokens | experts needed | ms | weights, TB/s |\n|--:|--:|--:|--:|")
    for tokens in map(int, sizes or TOKENS):
        call, needed = layers_call(architecture, store, tokens, backend)
        seconds = layer_seconds(call)
        rate = needed * store.weights[0].nbytes / seconds
        print(f"| {tokens:,} | {needed:.0f} | {1e3 * seconds:.3f} | {rate / 1e12:.2f} |", flush=True)


if __name__ == "__main__":
    main()
