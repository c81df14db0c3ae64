"""Times decode on the default model when it is resident, and when it is paged but every needed expert is cached.

Usage: python benchmarks/cached_decode.py [ROUNDS]

The engines take turns to repeat one answer, which leaves its experts in the slots.
"""

import statistics
import sys
import time

from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.weights.source import DEFAULT_MODEL, open_model
from pagedmoe.serve import SamplingParams
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions

TOKENS = 8


def decode(engine: Engine) -> tuple[float, int]:
    """The seconds and the misses, after the first token."""
    marks = []
    params = SamplingParams(max_tokens=1 + TOKENS, temperature=0, ignore_eos=True)
    engine.submit(
        engine.tokenizer.encode("The"),
        params,
        lambda _: marks.append((time.perf_counter(), engine.counters.expert_misses)),
    )
    while engine.busy:
        engine.step()
    return marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1]


def main(rounds: int) -> None:
    source, options = open_model(DEFAULT_MODEL), EngineOptions(max_model_len=64, kv_cache_tokens=64, max_num_seqs=1)
    settings = {
        "resident": ModelOptions(),
        "paged": ModelOptions(resident_experts=0.97, pack_experts=False),
        "paged and packed": ModelOptions(resident_experts=0.74, pack_experts=True),
    }
    engines = {name: Engine.load(source, model_options, options) for name, model_options in settings.items()}
    assert [engine.model.plan.paged for engine in engines.values()] == [False, True, True]
    results = [{name: decode(engine) for name, engine in engines.items()} for _ in range(2 + rounds)][2:]
    for name in engines:
        rate = TOKENS / statistics.median(result[name][0] for result in results)
        ratio = statistics.median(result["resident"][0] / result[name][0] for result in results)
        misses = sum(result[name][1] for result in results)
        print(f"{name:18}{rate:6.1f} tokens/s, measured; median ratio to resident {ratio:.3f}; {misses} misses")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
