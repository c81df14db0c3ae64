"""Peak memory and the time to resume, for a run on millions of rows and for one on a thousand.

    python benchmarks/large_data.py --folder=SCRATCH [--rows=2000000] FINETUNE_FLAGS

Each run takes a step, and is then resumed for another, twice and in turn. The data and its tokens stay in the folder.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

WORDS = "the order of a blue kettle was sent late and came back with one cracked lid so please refund my card".split()  # noqa: SIM905


def write_rows(path: Path, rows: int) -> None:
    generator = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            prompt, completion = (" ".join(generator.choices(WORDS, k=count)) for count in (30, 8))
            file.write(f"{json.dumps({'prompt': f'Ticket {number}: {prompt}', 'completion': f' {completion}'})}\n")


def run(folder: Path, rows: int, step: int, flags: list[str]) -> tuple[float, float]:
    """The seconds until that step is done, and the peak GiB."""
    paths = f"--data={folder / f'{rows}.jsonl'}", f"--output_dir={folder / f'run-{rows}'}"
    command = [sys.executable, "-m", "pagedmoe.cli.main", "finetune", *paths, "--steps=9", f"--stop_after={step}"]
    start, seconds, lines = time.perf_counter(), None, []
    environment = os.environ | {"PAGEDMOE_CACHE": str(folder / "cache")}
    process = subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment)
    for line in process.stdout or ():
        lines.append(line.decode())
        seconds = time.perf_counter() - start if line.startswith(f"step {step}/".encode()) else seconds
    _, status, usage = os.wait4(process.pid, 0)
    if status or seconds is None:
        sys.exit("".join(lines))
    return seconds, usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=2_000_000)
    options, flags = parser.parse_known_args()
    folder, sizes = options.folder, (1000, options.rows)
    shutil.rmtree(folder / "cache/tokens", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    for rows in sizes:
        shutil.rmtree(folder / f"run-{rows}", ignore_errors=True)
        write_rows(folder / f"{rows}.jsonl", rows)
    print("| rows | command | seconds to the end of its step | peak memory, GiB |\n|---|---|---|---|")
    for step in 1, 2, 3:
        for rows in sizes:
            seconds, peak = run(folder, rows, step, flags)
            print(f"| {rows:,} | {'first' if step == 1 else 'resumed'} | {seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
