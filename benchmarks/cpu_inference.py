"""Times the default model on this CPU beside llama.cpp and transformers. See docs/reference/speed.md."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gguf
import yaml
from cpu_workloads import WORKLOADS, Subject, Workload

from pagedmoe.models.formats import CodedFormat
from pagedmoe.models.model import Model, tree_bytes
from pagedmoe.models.weights.source import DEFAULT_MODEL

HERE = Path(__file__).parent
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

type Timer = Callable[[Workload], float | None]  # Seconds, or None for a workload that is left out.


def output(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed: {result.stderr[-500:]}")
    return result.stdout


def llama_seconds(programs: Path, gguf: Path, flags: list[str], workload: Workload) -> float:
    """A short prompt warms it up, as its own warm-up is as long as the test."""
    common = "-m", gguf, "-t", THREADS, *flags
    if workload.streams > 1:
        sizes = "-npp", workload.prompt, "-ntg", workload.decoded, "-npl", workload.streams, "-c", 2048
        lines = output(programs / "llama-batched-bench", *common, *sizes, "--output-format", "jsonl")
        return json.loads(lines.strip().splitlines()[-1])["t_tg"]
    prompts = workload.prompt if workload.decoded else f"16,{workload.prompt}"
    sizes = "-p", prompts, "-n", workload.decoded, "-r", 1, "--no-warmup"
    return json.loads(output(programs / "llama-bench", *common, *sizes, "-o", "json"))[-1]["avg_ns"] / 1e9


@contextlib.contextmanager
def transformers_timer(python: str, subject: Subject, decodes: bool) -> Iterator[Timer]:
    command = [python, "-P", HERE / "transformers_peer.py", DEFAULT_MODEL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def generate(workload: Workload, tokens: int) -> float:
            print(json.dumps([subject.prompts(workload), tokens]), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        def seconds(workload: Workload) -> float | None:
            if not workload.decoded:
                return generate(workload, 1)
            return generate(workload, 1 + workload.decoded) - generate(workload, 1) if decodes else None

        print(json.loads(peer.stdout.readline()))
        generate(WORKLOADS["prefill of 512"], 1)  # oneDNN builds a kernel for each shape that it meets.
        yield seconds


def token_bytes(model: Model) -> int:
    """The weights that one token reads. Of an embedding that is not also the head, it reads next to nothing."""
    demand, format = model.plan.demand, model.deployment.format
    experts = demand.layers * demand.expert_bytes
    if isinstance(format, CodedFormat):  # A layer reads only its own encoding's part of a slot.
        experts = sum(4 * slot[-1].end_row * slot[-1].panels.columns for slot in format.layers)
    unread = 0 if model.architecture.tied_head else tree_bytes(model.decoder.embedding)
    return tree_bytes(model.decoder) - unread + model.architecture.moe.top_k * experts


def file_token_bytes(path: Path, model: Model) -> int:
    moe = model.architecture.moe
    tensors = [x for x in gguf.GGUFReader(path).tensors if model.architecture.tied_head or "token_embd" not in x.name]
    return sum(each.n_bytes * moe.top_k // moe.experts if "_exps" in each.name else each.n_bytes for each in tensors)


def summary(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(above: list[float], below: list[float], scale: float = 1) -> str:
    return summary([scale * a / b for a, b in zip(above, below, strict=True)], 2)


def compare(timers: dict[str, Timer], rounds: int, read_rate: Path, sizes: dict[str, int]) -> None:
    rates, reads = defaultdict(list), []
    for turn in range(rounds):
        reads.append(float(output(read_rate, THREADS)))
        for name, workload in WORKLOADS.items():
            for engine in list(timers)[:: -1 if turn % 2 else 1]:
                if (seconds := timers[engine](workload)) is not None:
                    rates[name, engine].append(workload.tokens / seconds)
                    print(f"{name}, {engine}: {workload.tokens / seconds:.1f}", file=sys.stderr)
    print(f"\nmeasured: median (range) of {rounds} rounds\n")
    print("| workload | engine | tokens/s | pagedmoe's rate over it |\n|---|---|--:|--:|")
    for name in WORKLOADS:
        for engine in filter(lambda engine: rates[name, engine], timers):
            ratio = "" if engine == "pagedmoe" else ratios(rates[name, "pagedmoe"], rates[name, engine])
            print(f"| {name} | {engine} | {summary(rates[name, engine], 1)} | {ratio} |")
    print(f"\nMemory reads at {summary([rate / 1e9 for rate in reads], 1)} GB/s")
    for engine, size in sizes.items():
        share = ratios(rates["decode, 1 stream", engine], reads, size)
        print(f"{engine} reads {size / 1e6:.0f} MB a token, at {share} of that rate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torch_python", nargs="?", help="A Python that has torch and transformers.")
    parser.add_argument("rounds", nargs="?", type=int, default=5)
    parser.add_argument("--llama", type=Path, help="The folder with llama-bench and llama-batched-bench.")
    parser.add_argument(
        "--gguf", type=Path, help="The default model as llama.cpp's users have it. Both engines run it."
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        help="Time the hub's model with an option too, such as weight_dtype=int4.",
    )
    parser.add_argument("--llama_flags", default="", help="More flags for both, such as '-fa off'.")
    parser.add_argument("--transformers_decode", action="store_true", help="Time its decoding too, which is slow.")
    options = parser.parse_args()
    if (options.llama is None) != (options.gguf is None):
        parser.error("--llama and --gguf go together")

    with contextlib.ExitStack() as stack:
        read_rate = Path(stack.enter_context(tempfile.TemporaryDirectory()), "read_rate")
        output(os.environ.get("CXX", "c++"), "-O2", "-march=native", "-pthread", HERE / "read_rate.cc", "-o", read_rate)
        subject = Subject(model=str(options.gguf or DEFAULT_MODEL))
        print(f"{subject.engine.model.backend}, {THREADS} threads")
        subjects = {"pagedmoe": subject}
        subjects |= {f"pagedmoe, {each}": Subject(**yaml.safe_load(each.replace("=", ": "))) for each in options.also}
        timers: dict[str, Timer] = {name: each.seconds for name, each in subjects.items()}
        sizes = {name: token_bytes(each.engine.model) for name, each in subjects.items()}
        if options.llama:
            timers["llama.cpp"] = partial(llama_seconds, options.llama, options.gguf, options.llama_flags.split())
            sizes["llama.cpp"] = file_token_bytes(options.gguf, subject.engine.model)
        if options.torch_python:
            timer = transformers_timer(options.torch_python, subject, options.transformers_decode)
            timers["transformers"] = stack.enter_context(timer)
        compare(timers, options.rounds, read_rate, sizes)


if __name__ == "__main__":
    main()
