"""Times the default model in bfloat16 on this CPU beside transformers, in turns, and measures peak memory.

Usage: python benchmarks/cpu_inference.py TORCH_PYTHON [ROUNDS]     TORCH_PYTHON has torch and transformers.

Prompts are pieces of the licence, since random tokens misstate routing. A decode rate leaves out the prefill: it comes
from the difference between generating many tokens and one.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from pagedmoe.models.loading import ModelOptions
from pagedmoe.models.source import DEFAULT_MODEL, open_model
from pagedmoe.paging.sizes import format_size
from pagedmoe.serve import SamplingParams
from pagedmoe.serve.api import complete_all
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.limits import EngineOptions

HERE = Path(__file__).parent
DECODED = 24

type Timer = Callable[[list[list[int]], int], float]


def rates(seconds: Timer, text: list[int]) -> dict[str, float]:
    def decode(streams: int) -> float:
        prompts = [text[100 * stream :][:16] for stream in range(streams)]
        return streams * DECODED / (seconds(prompts, 1 + DECODED) - seconds(prompts, 1))

    return {
        "decode, 1 stream": decode(1),
        "decode, 16 streams": decode(16),
        "prefill of 512": 512 / seconds([text[:512]], 1),
    }


def compare_speed(torch_python: str, rounds: int) -> None:
    source = open_model(DEFAULT_MODEL)
    text = source.tokenizer.encode(" ".join((HERE.parent / "LICENSE").read_text().split()))
    engine = Engine.load(
        source, ModelOptions(), EngineOptions(max_model_len=1024, max_num_seqs=16, prefix_caching=False)
    )

    def ours(prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        complete_all(
            engine, prompts, [SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)] * len(prompts)
        )
        return time.perf_counter() - start

    command = [torch_python, "-P", HERE / "transformers_peer.py", DEFAULT_MODEL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def theirs(prompts: list[list[int]], tokens: int) -> float:
            print(json.dumps([prompts, tokens]), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        print(f"{engine.model.backend} against {json.loads(peer.stdout.readline())}, {os.cpu_count()} cores")
        _warm_up, *results = [(rates(ours, text), rates(theirs, text)) for _ in range(1 + rounds)]
    print(f"{'tokens/s, measured':22}{'pagedmoe':>10}{'transformers':>14}   ratio: median (range) of {rounds} rounds")
    for name in results[0][0]:
        mine, other = ([result[side][name] for result in results] for side in range(2))
        ratios = sorted(a / b for a, b in zip(mine, other, strict=True))
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name:22}{statistics.median(mine):10.1f}{statistics.median(other):14.1f}   {spread}")
    gains = [mine["decode, 16 streams"] / mine["decode, 1 stream"] for mine, _ in results]
    print(f"16 streams give {statistics.median(gains):.2f} times the rate of one")


def measure_memory(resident_experts: float) -> None:
    command = [sys.executable, "-P", "-m", "pagedmoe.cli.main", "generate", "--prompt=Why is the sky blue?"]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--max_tokens=32", f"--resident_experts={resident_experts}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    process.stdout.read(1)
    first_token = time.perf_counter() - start
    summary = process.stderr.read().decode()
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
    print(f"--resident_experts={resident_experts}: peak {format_size(peak)}, first token after {first_token:.1f} s")
    print(summary)


if __name__ == "__main__":
    for share in (1, 0.5):  # First, because a child's peak starts at its parent's size.
        measure_memory(share)
    compare_speed(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 5)
