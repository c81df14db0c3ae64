"""How far pagedmoe and llama.cpp each stray from the default model's bfloat16 weights, on the same GGUF files.

Both run as their users run them, so the rounding of activations counts. The reference is float32 arithmetic on the
bfloat16 weights. See docs/reference/quantisation.md.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from cpu_inference import THREADS, output
from quantisation import WINDOW, log_probabilities, read_text, with_error

from pagedmoe.models.loading.load import load, plan_here
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.task import Task

SCORED = slice(WINDOW // 2, WINDOW - 1)  # The positions of a window that llama-perplexity writes.
DEPTH = 16  # It writes no log-probability further below the largest than this, so ours are raised alike.


def run_llama(programs: Path, gguf: Path, text: Path, windows: int, saved: Path) -> None:
    sizes = "-c", WINDOW, "-b", WINDOW, "--chunks", windows, "-t", THREADS
    output(programs / "llama-perplexity", "-m", gguf, "-f", text, *sizes, "--kl-divergence-base", saved)


def read_llama(saved: Path) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """The windows' tokens, and each one's log-probabilities."""
    _, vocabulary, windows = np.fromfile(saved, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(saved, np.int32, windows * WINDOW, offset=20).reshape(windows, WINDOW)
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.memmap(saved, row, "r", 20 + tokens.nbytes).reshape(windows, -1)
    return tokens, (own["steps"][:, :vocabulary] * own["scale"][:, None] + own["least"][:, None] for own in rows)


def ours(tokens: np.ndarray, task: Task) -> Iterator[np.ndarray]:
    source = task.options.open()
    return (own[SCORED] for own in log_probabilities(load(plan_here(source.architecture, task), source), tokens))


def divergences(reference: list[np.ndarray], others: Iterable[np.ndarray]) -> np.ndarray:
    """Each window's mean, in millinats."""

    def floored(values: np.ndarray) -> np.ndarray:
        return np.maximum(values, values.max(1, keepdims=True) - DEPTH)

    pairs = zip(reference, others, strict=True)
    return np.array([1e3 * (np.exp(exact) * (floored(exact) - floored(other))).sum(1).mean() for exact, other in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Plain text, or JSON lines whose values are joined.")
    parser.add_argument("llama", type=Path, help="The folder with llama-perplexity.")
    parser.add_argument("gguf", type=Path, nargs="+", help="The default model, as llama-quantize writes it.")
    parser.add_argument("--windows", type=int, default=8, help=f"Of {WINDOW} tokens each.")
    parser.add_argument("--weight_dtype", nargs="*", default=[], help="Also score these.")
    parser.add_argument("--keep", type=Path, help="A folder in which llama.cpp's results wait for another run.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, text = options.keep or Path(scratch), Path(scratch, "text.txt")
        text.write_text(read_text(options.text)[: 8 * WINDOW * options.windows])
        saved = {gguf: folder / f"{gguf.stem}-{options.windows}.logits" for gguf in options.gguf}
        for gguf in (gguf for gguf, file in saved.items() if not file.exists()):
            print(f"llama.cpp reads {gguf}", file=sys.stderr)
            run_llama(options.llama, gguf, text, options.windows, saved[gguf])
        tokens, _ = read_llama(saved[options.gguf[0]])
        reference = list(ours(tokens, Task(ModelOptions(dtype="float32"))))
        print(f"measured on {len(tokens)} windows, in millinats; ± is the standard error over windows\n")
        print("| weights | pagedmoe | llama.cpp | difference |\n|---|--:|--:|--:|")
        for gguf, file in saved.items():
            own = divergences(reference, ours(tokens, Task(ModelOptions(model=str(gguf)))))
            theirs = divergences(reference, read_llama(file)[1])
            print(f"| {gguf.name} | {with_error(own, 2)} | {with_error(theirs, 2)} | {with_error(own - theirs, 2)} |")
        for name in (None, *options.weight_dtype):
            own = divergences(reference, ours(tokens, Task(ModelOptions(weight_dtype=name))))
            print(f"| {name or 'bfloat16'} | {with_error(own, 2)} | | |", flush=True)


if __name__ == "__main__":
    main()
