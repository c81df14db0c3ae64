"""Times the third turn of a chat to its first token, against a prompt that has only that turn's new tokens.

Usage: python benchmarks/chat_turns.py [ROUNDS [THIRD_QUESTION]]

The new tokens are those after the second answer. The questions are model-written.
"""

import statistics
import sys
import time

from pagedmoe.cli.chat_models import LocalModel
from pagedmoe.common.progress import no_progress
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.request import SamplingParams

TARGET = 1.2
EARLIER = "Why is the sky blue? Answer in two sentences.", "And why is a sunset red? Be as brief."
THIRD = "What about Mars?"


def timed(model: LocalModel, messages: list[dict]) -> tuple[float, str, object]:
    """The seconds to the first token, the answer, and its counts."""
    start, pieces = time.perf_counter(), []
    outcome = model.answer(messages, lambda _, content: pieces.append((time.perf_counter(), content)))
    return pieces[0][0] - start, "".join(content for _, content in pieces), outcome


def one_round(engine: Engine, question: str) -> tuple[float, float, int, int, int]:
    """The two times; and the tokens of the prompt, those that are new, and those that were computed."""
    for pool in engine.scheduler.kv.pools:
        pool.forget()
    model, messages = LocalModel(engine, None, SamplingParams(temperature=0, max_tokens=120), {}), []
    for earlier in EARLIER:
        _, answer, second = timed(model, [*messages, {"role": "user", "content": earlier}])
        messages += [{"role": "user", "content": earlier}, {"role": "assistant", "content": answer}]
    messages.append({"role": "user", "content": question})
    seconds, _, third = timed(LocalModel(engine, None, SamplingParams(max_tokens=1), {}), messages)
    new = engine.tokenizer.encode_chat(messages)[second.prompt_tokens + second.generated_tokens :]
    start = time.perf_counter()
    complete_all(engine, [new], [SamplingParams(max_tokens=1)])
    alone = time.perf_counter() - start
    return seconds, alone, third.prompt_tokens, len(new), third.prompt_tokens - third.cached_tokens


def main() -> bool:
    options = ModelOptions()
    engine = Engine.load(options.open(), options, EngineOptions(max_num_seqs=1))
    engine.executor.prepare(no_progress, engine.limits.buckets)
    print(engine.model.backend)
    question = sys.argv[2] if len(sys.argv) > 2 else THIRD
    rounds = [one_round(engine, question) for _ in range(int(sys.argv[1] if len(sys.argv) > 1 else 5))]
    seconds, alone, prompt, new, computed = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(ratios := [turn / plain for turn, plain, *_ in rounds])
    print(f"measured: {new} new tokens of {prompt}, {computed} computed; {seconds:.3f} s against {alone:.3f} s")
    print(f"ratio {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}); target {TARGET}")
    return ratio <= TARGET


if __name__ == "__main__":
    sys.exit(not main())
