"""Trains for the same time by LoRA and by blocks, and sets held-out loss, speed and peak memory side by side.

    python -P benchmarks/block_tuning.py TRAIN_FILE TEST_FILE NEW_FOLDER [--seconds=240]

The files have GSM8K's columns. Each side is a process of its own. The one that has had the least time takes the next
step, so a machine whose speed drifts treats them alike. Loading, compiling and saving are not timed, but count for the
peak. The rate is constant, since no side knows its number of steps.
"""

import argparse
import multiprocessing
import resource
from multiprocessing.connection import Connection
from pathlib import Path

from pagedmoe.train import evaluate, finetune

COLUMNS = {"prompt_column": "question", "completion_column": "answer"}
SHARED = {"batch_size": 1, "steps": 10**4, "schedule": "constant", "warmup_steps": 3, "checkpoint_every": 0}
SIDES = {"lora": {}, "blocks": {"tune": "blocks"}, "blocks-4": {"tune": "blocks", "block_steps": 4}}


def work(side: str, data: str, folder: Path, pipe: Connection) -> None:
    def on_step(entry: dict) -> bool:
        pipe.send(entry)
        return pipe.recv()

    finetune(data, folder / side, on_step=on_step, checkpoint_minutes=0, **COLUMNS, **SHARED, **SIDES[side])
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


def seconds(log: list[dict]) -> float:
    return sum(entry["tokens"] / entry["tokens_per_s"] for entry in log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "folder"):
        parser.add_argument(name)
    parser.add_argument("--seconds", type=float, default=240)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    (folder := Path(options.folder)).mkdir(parents=True)
    pipes, logs, peaks = {}, {}, {}
    for side in SIDES:
        pipes[side], theirs = context.Pipe()
        context.Process(target=work, args=(side, options.train, folder, theirs), daemon=True).start()
        logs[side] = [pipes[side].recv()]
    while seconds(logs[side := min(logs, key=lambda side: seconds(logs[side]))]) < options.seconds:
        pipes[side].send(False)
        logs[side].append(pipes[side].recv())
    for side, pipe in pipes.items():
        pipe.send(True)
        peaks[side] = pipe.recv()
    base, *results = evaluate(options.test, {side: folder / side for side in SIDES}, eval_answers=0, **COLUMNS)
    print("| side | steps | tokens/s | peak memory, GiB | held-out loss | its change (95%) |\n" + "|---" * 6 + "|")
    print(f"| untuned | | | | {base.loss:.4f} | |")
    for (side, log), result in zip(logs.items(), results, strict=True):
        speed, ends = sum(entry["tokens"] for entry in log) / seconds(log), result.change_intervals["loss"]
        change = " to ".join(f"{end:+.3f}" for end in ends or ())
        print(f"| {side} | {len(log)} | {speed:.0f} | {peaks[side]:.2f} | {result.loss:.4f} | {change} |")


if __name__ == "__main__":
    main()
