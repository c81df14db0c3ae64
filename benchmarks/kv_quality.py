"""How far each type of KV cache moves the default model's predictions, scored as gguf_quality.py scores weights.

See docs/reference/quantisation.md. It needs the package `gguf`.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf_quality import divergences, ours
from quantisation import WINDOW, read_windows, with_error

from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.weights.source import DEFAULT_MODEL, open_model
from pagedmoe.serve.memory.limits import KV_DTYPES, EngineOptions
from pagedmoe.serve.memory.task import ServingTask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Plain text, or JSON lines whose values are joined.")
    parser.add_argument("--windows", type=int, default=8, help=f"The most, of {WINDOW} tokens each.")
    options = parser.parse_args()
    windows = read_windows(options.text, open_model(DEFAULT_MODEL), options.windows)

    def predictions(dtype: str, kv_dtype: str | None = None) -> Iterator[np.ndarray]:
        task = ServingTask(ModelOptions(dtype=dtype), EngineOptions(max_model_len=WINDOW, kv_dtype=kv_dtype))
        return ours(windows, task)

    reference = list(predictions("float32"))
    print(f"measured on {len(windows)} windows of {WINDOW} tokens; ± is the standard error over windows\n")
    print("| KV cache | KL divergence, millinats |\n|---|--:|")
    for name in (None, *KV_DTYPES):
        print(f"| {name or 'bfloat16'} | {with_error(divergences(reference, predictions('bfloat16', name)), 2)} |")


if __name__ == "__main__":
    main()
