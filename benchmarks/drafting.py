"""Times a step with drafts beside a plain one. Their ratio is the tokens that it must give to pay.

Usage: python benchmarks/drafting.py [ROUNDS]

The model is Qwen3.5-35B-A3B in int4 with random weights and half its experts, so that it fits 16 GiB. Its drafts are
nearly all wrong, which changes what a step gives but not what it costs.
"""

import dataclasses
import statistics
import sys
import time

from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.request import SamplingParams

DRAFTS, STEPS = (0, 1, 2, 3), 12


def engines() -> dict[int, Engine]:
    """They share the weights."""
    source = open_model("qwen3.5-35b-a3b")
    moe = source.architecture.moe
    halved = dataclasses.replace(source.architecture, moe=dataclasses.replace(moe, experts=moe.experts // 2))
    options = ModelOptions(random_weights=True, weight_dtype="int4", resident_experts=1.0)
    sizes = EngineOptions(max_num_seqs=1, max_model_len=256, max_num_batched_tokens=4, speculative_tokens=max(DRAFTS))
    loaded = Engine.load(dataclasses.replace(source, architecture=halved), options, sizes)

    def with_drafts(count: int) -> Engine:
        limits = dataclasses.replace(loaded.limits, speculative_tokens=count)
        return Engine(loaded.model.under(dataclasses.replace(loaded.model.deployment, limits=limits)), source.tokenizer)

    return {count: with_drafts(count) for count in DRAFTS}


def step_milliseconds(engine: Engine, seed: int) -> float:
    answer = engine.submit([100, 101], SamplingParams(max_tokens=200, ignore_eos=True, seed=seed), lambda _: None)
    for _ in range(3):
        engine.step()
    start = time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    seconds = time.perf_counter() - start
    engine.abort(answer)
    engine.step()
    return 1e3 * seconds / STEPS


def main(rounds: int) -> None:
    """The cases take turns. The first round compiles, and is left out."""
    cases = engines()
    times = [[step_milliseconds(engine, seed) for engine in cases.values()] for seed in range(1 + rounds)][1:]
    for index, count in enumerate(cases):
        own, ratios = [row[index] for row in times], [row[index] / row[0] for row in times]
        print(
            f"measured: {count} drafts: {statistics.median(own):.0f} ms a step, {statistics.median(ratios):.2f} "
            f"plain steps ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
