"""Runs one long chat, many at once, and one again, with the live split and with fixed ones, on the default model.

Usage: python benchmarks/live_split.py

A CPU has no slow link, so the real engine's counts of bytes and steps are costed as on an accelerator. The seconds are
predicted. Besides the splits that the controller has, it fixes the one halfway between the first two.
"""

import dataclasses
import itertools
from pathlib import Path

from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.weights.source import DEFAULT_MODEL, open_model
from pagedmoe.serve import SamplingParams
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.memory.limits import EngineOptions
from pagedmoe.serve.memory.split_costs import DEVICE_SPEED
from pagedmoe.serve.memory.splits import at_split

DEVICE_MEMORY = 1811 * 2**20
LINK_SPEED = 25 * 10**9
CHATS = 48
TURNS = ("Explain how tides work.", "How do sailors use that?", "Now write a short story about one such sailor.")


def long_chat(engine: Engine, opening: str) -> None:
    messages = [{"role": "system", "content": opening}]
    for question in TURNS:
        messages.append({"role": "user", "content": question})
        params = SamplingParams(max_tokens=280, ignore_eos=True, temperature=0)
        (answer,) = complete_all(engine, [engine.tokenizer.encode_chat(messages)], [params])
        messages.append({"role": "assistant", "content": answer.text})


def many_chats(engine: Engine) -> None:
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    passages = (" ".join(words[30 * chat :][:60]) for chat in range(CHATS))
    prompts = [engine.tokenizer.encode(f"{passage}\n\nIn plain words, this says that") for passage in passages]
    complete_all(engine, prompts, [SamplingParams(max_tokens=110, ignore_eos=True, temperature=0)] * CHATS)


def predicted_seconds(engine: Engine) -> float:
    """Every step reads the weights that it uses, and waits for its copies."""
    counters, demand = engine.counters, engine.model.plan.demand
    read = counters.steps * demand.weights + (counters.expert_hits + counters.expert_misses) * demand.expert_bytes
    return read / DEVICE_SPEED + counters.expert_bytes_copied / LINK_SPEED


def run(name: str, engine: Engine) -> list[float]:
    marks, splits = [0.0], []
    for phase in (
        lambda: long_chat(engine, "Be thorough."),
        lambda: many_chats(engine),
        lambda: long_chat(engine, "Be kind."),
    ):
        phase()
        marks.append(predicted_seconds(engine))
        splits.append(engine.executor.model.plan.slots)
    seconds = [after - before for before, after in itertools.pairwise(marks)] + marks[-1:]
    print(
        f"{name:18}{''.join(f'{value:12.2f}' for value in seconds)}   {splits}, {engine.counters.split_moves} moves",
        flush=True,
    )
    return seconds


def main() -> None:
    options = EngineOptions(
        max_model_len=1024, max_num_seqs=CHATS, max_num_batched_tokens=256, host_link_speed=LINK_SPEED
    )
    live = Engine.load(open_model(DEFAULT_MODEL), ModelOptions(device_memory=DEVICE_MEMORY), options)
    model, tokenizer, limits = live.model, live.tokenizer, live.limits
    print(f"{'predicted seconds':18}{'one chat':>12}{'many':>12}{'one chat':>12}{'all':>12}   slots after each phase")
    moving, fixed = run("live", live), []
    del live
    for tokens in sorted([*limits.splits, sum(limits.splits[:2]) // 32 * 16]):
        split = at_split(model.deployment, tokens)
        sizes = dataclasses.replace(split.limits, max_model_len=min(tokens, limits.max_model_len))
        fixed.append(
            run(f"{tokens} KV tokens", Engine(model.under(dataclasses.replace(split, limits=sizes)), tokenizer))
        )
    print(
        f"{'live / best fixed':18}"
        + "".join(f"{own / min(others):12.3f}" for own, *others in zip(moving, *fixed, strict=True))
    )


if __name__ == "__main__":
    main()
