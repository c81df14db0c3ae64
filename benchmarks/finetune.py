"""Trains one adapter with pagedmoe and with PEFT or TRL, from the same first factors on the same batches.

    python -P benchmarks/finetune.py --peft_python=PYTHON --sides=pagedmoe,peft [--plot=FILE] FINETUNE_FLAGS

PYTHON has torch, transformers, peft and trl. The sides of TRL are for --objective=dpo, with no held-out rows. Each side
is a process of its own, and they take steps in turn, so a machine whose speed drifts treats them alike. The first step
is left out of the speed. Results go under --output_dir.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from pagedmoe.cli import finetune
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.models.lora.adapter import Adapter, Factors
from pagedmoe.models.lora.peft_writer import peft_files
from pagedmoe.train.data import TrainingBatch, batches
from pagedmoe.train.job import TrainingJob
from pagedmoe.train.lora.tuner import first_factors
from pagedmoe.train.optimiser import learning_rate

SIDES = {
    "pagedmoe": ["--resident_experts=1"],
    "pagedmoe-half": ["--resident_experts=0.5"],
    "peft": [],
    "peft-checkpointing": ["--checkpointing"],
    "trl": [],
    "trl-bfloat16": ["--bfloat16"],
}


def work(job: TrainingJob) -> None:
    """Our side. Like PEFT's, it reports when ready, and then answers each line on stdin with one entry of the log."""
    from pagedmoe.train.trainer import Trainer

    with Trainer.open(job) as trainer:
        print(json.dumps({"backend": str(trainer.model.backend)}), flush=True)
        entries = trainer.train()
        for _ in sys.stdin:
            entry = next(entries) | {"peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
            print(json.dumps(entry), flush=True)
        list(entries)


def write_peft_job(job: TrainingJob, folder: Path) -> None:
    recipe, steps, record = job.recipe, range(job.recipe.steps), job.record(0)
    factors = {key: Factors(*pair, record.scales[key[1]]) for key, pair in first_factors(job).items()}
    folder.mkdir(parents=True)
    for name, content in peft_files(Adapter(factors, "the first factors"), job.source).items():
        (folder / name).write_bytes(content)
    train = batches(job.examples, job.data_options, recipe.batch_size, recipe.seed)
    parts = {"train": [train[step] for step in steps]}
    if job.eval_examples:
        parts["eval"] = list(batches(job.eval_examples, job.data_options, 4, None))
    for name, found in parts.items():
        np.savez(
            folder / name, **dict(zip(TrainingBatch._fields, map(np.stack, zip(*found, strict=True)), strict=True))
        )
    rates = [learning_rate(recipe, step) for step in steps]
    (folder / "job.json").write_text(json.dumps(record.settings | {"rates": rates}))


def take_turns(commands: dict[str, list[str]], turns: int) -> dict[str, list[dict]]:
    logs: dict[str, list[dict]] = {side: [] for side in commands}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        workers = {side: stack.enter_context(subprocess.Popen(command, **pipes)) for side, command in commands.items()}
        for side, worker in workers.items():
            print(side, json.loads(worker.stdout.readline()), file=sys.stderr)
        for _ in range(turns):
            for side, worker in workers.items():
                start = time.perf_counter()
                worker.stdin.write("\n")
                logs[side].append(json.loads(worker.stdout.readline()) | {"seconds": time.perf_counter() - start})
                print(side, logs[side][-1], file=sys.stderr)
    return logs


def plot(logs: dict[str, list[dict]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (side, log), line, mark in zip(logs.items(), ["-", "--", ":", "-."], "ox+^", strict=False):
        train, test = ([(e["step"], e[name]) for e in log if name in e] for name in ("loss", "eval_loss"))
        (drawn,) = axes.plot(*zip(*train, strict=True), line, label=f"{side}: batch")
        if test:
            axes.plot(*zip(*test, strict=True), mark, color=drawn.get_color(), label=f"{side}: test file")
    axes.set(xlabel="step", ylabel="loss (measured)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--peft_python", default=sys.executable)
    parser.add_argument("--sides", default="pagedmoe,peft", help=f"Of {', '.join(SIDES)}.")
    parser.add_argument("--plot")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options, flags = parser.parse_known_args()
    parse_flags(finetune.FLAGS, [*flags, "--eval_every=0", "--eval_answers=0"])
    job = finetune.job_from_flags()
    if options.worker:
        return work(job)
    folder = Path(job.options.output_dir)
    if folder.exists():
        parser.error(f"{folder} exists; give a new --output_dir")
    write_peft_job(job, folder / "start")
    ours = [sys.executable, "-P", __file__, "--worker", *flags]
    commands = {}
    for side in options.sides.split(","):
        if (name := side.partition("-")[0]) == "pagedmoe":
            commands[side] = [*ours, *SIDES[side], f"--output_dir={folder / side}"]
        else:
            script = Path(__file__).with_name(f"finetune_{name}.py")
            commands[side] = [options.peft_python, "-P", str(script), str(folder / "start"), *SIDES[side]]
    logs = take_turns(commands, job.recipe.steps + 2 * bool(job.eval_examples))
    (folder / "logs.json").write_text(json.dumps(logs))
    print("| side | tokens/s | peak memory, GiB | last loss | evaluation loss |\n|---|---|---|---|---|")
    for side, log in logs.items():
        steps = [entry for entry in log if "loss" in entry][1:]
        speed = sum(entry["tokens"] for entry in steps) / sum(entry["seconds"] for entry in steps)
        tested = " to ".join(f"{entry['eval_loss']:.4f}" for entry in log if "eval_loss" in entry)
        print(f"| {side} | {speed:.1f} | {log[-1]['peak_kib'] / 2**20:.2f} | {steps[-1]['loss']:.4f} | {tested} |")
    if options.plot:
        plot(logs, options.plot)


if __name__ == "__main__":
    main()
