"""Counts a paging policy's misses in the engine, which answers chat prompts one after another.

Usage: python benchmarks/policies.py --resident_experts=0.5 --paging_policy=NAME [--routing_trace=FILE]

It takes the model flags of `pagedmoe generate`. The prompts in `policy_prompts.yaml` are model-written.
"""

import dataclasses
from pathlib import Path

import yaml
from absl import app, flags

from pagedmoe.cli.options import define_options, read_options
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.engine import Counters, Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.request import SamplingParams

define_options(flags.FLAGS, ModelOptions)
_PROMPTS = flags.DEFINE_enum("prompts", "held_out", ["held_out", "tuning"], "Which prompts to answer.")
_COUNT = flags.DEFINE_integer("count", 12, "How many of them.", lower_bound=1)
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", 200, "The most tokens of an answer.", lower_bound=2)
_TRACE = flags.DEFINE_string("routing_trace", None, "Record the routing here, for `pagedmoe replay`.")


def answer(engine: Engine, text: str) -> list[Counters]:
    """The engine's counters at each token. The first marks the end of the prefill."""
    marks: list[Counters] = []
    prompt = engine.tokenizer.encode_chat([{"role": "user", "content": text}])
    params = SamplingParams(max_tokens=_MAX_TOKENS.value, temperature=0)
    engine.submit(prompt, params, lambda _: marks.append(dataclasses.replace(engine.counters)))
    while engine.busy:
        engine.step()
    return marks


def main(_: list[str]) -> None:
    options = read_options(flags.FLAGS, ModelOptions)
    engine_options = EngineOptions(
        max_model_len=512 + _MAX_TOKENS.value,
        max_num_seqs=1,
        prefix_caching=False,
        paging_mode="cache",
        routing_trace=_TRACE.value,
    )
    engine = Engine.load(open_model(options.model), options, engine_options)
    prompts = yaml.safe_load(Path(__file__).with_name("policy_prompts.yaml").read_bytes())[_PROMPTS.value]
    answers = [answer(engine, text) for text in prompts[: _COUNT.value]]
    steps, hits, misses, copied = (
        sum(getattr(marks[-1], name) - getattr(marks[0], name) for marks in answers)
        for name in ("steps", "expert_hits", "expert_misses", "expert_bytes_copied")
    )
    print(f"{options.paging_policy}, {engine.model.plan.slots} slots, measured over {steps} decode steps:")
    print(f"{misses} misses, {misses / (hits + misses):.3f} per use, {copied / steps / 2**20:.1f} MiB copied per token")


if __name__ == "__main__":
    app.run(main)
