"""Times decoding with room for adapters, by how many are loaded and how many a step uses.

Usage: python benchmarks/live_adapters.py [MAX_LORAS...]     0 is a server with no room.

The model is Granite. Each adapter has random factors of rank 16 on every target, the experts and the router included.
"""

import statistics
import sys
import time

import numpy as np

from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.lora.adapter import Adapter, Factors, layer_targets
from pagedmoe.models.lora.bank import stack_for
from pagedmoe.serve.adapters import AdapterOptions
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine, ReadAdapter
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.request import SamplingParams

RANK, TOKENS, ROUNDS = 16, 16, 7


def random_adapter(engine: Engine) -> ReadAdapter:
    model, draw = engine.model, np.random.default_rng(0)
    factors = {
        (layer, name): Factors(*(draw.standard_normal(shape, np.float32) / 100 for shape in target.shapes(RANK)), 1.0)
        for layer in range(len(model.architecture.layers))
        for name, target in layer_targets(model.architecture, layer).items()
    }
    bank = engine.executor.programs.bank
    stacked = stack_for(bank, Adapter(factors, "random"), model.layout, model.dtype, model.backend)
    return ReadAdapter(stacked, engine.vocabulary)


def step_milliseconds(engine: Engine, adapter: str | None) -> float:
    start = time.perf_counter()
    complete_all(engine, [[100]], [SamplingParams(max_tokens=TOKENS, ignore_eos=True, seed=0)], [adapter])
    return 1e3 * (time.perf_counter() - start) / TOKENS


def filled(places: int) -> Engine:
    options, sizes = ModelOptions(), EngineOptions(max_num_seqs=1, kv_cache_tokens=64, max_num_batched_tokens=1)
    engine = Engine.load(options.open(), options, sizes, later=AdapterOptions(max_loras=places or None))
    for name in range(places):
        engine.load_adapter(str(name), random_adapter(engine))
    return engine


def main(counts: list[int]) -> None:
    """The cases take turns. The first round compiles, and is left out."""
    engines = {count: filled(count) for count in counts}
    cases = [(count, adapter) for count in counts for adapter in (None, "0")[: 1 + bool(count)]]
    rounds = [[step_milliseconds(engines[count], adapter) for count, adapter in cases] for _ in range(1 + ROUNDS)]
    for (count, adapter), times in zip(cases, zip(*rounds[1:], strict=True), strict=True):
        print(
            f"measured: {count} loaded, using {'one' if adapter else 'none'}: {statistics.median(times):.1f} ms a step"
        )


if __name__ == "__main__":
    main([int(given) for given in sys.argv[1:]] or [0, 2, 8])
