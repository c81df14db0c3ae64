"""The default model's KL divergence from its bfloat16 weights, with experts in our formats and in llama.cpp's.

See docs/reference/quantisation.md. It needs the package `gguf`.
All arithmetic is float32, so only the experts' weights differ.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import jax
import numpy as np

from pagedmoe.kernels.backend import COMPILER_OPTIONS
from pagedmoe.kernels.paged_attention import page_size
from pagedmoe.models.loading.load import describe_here, plan_here
from pagedmoe.models.loading.options import EXPERT_DTYPES, ModelOptions
from pagedmoe.models.loading.reading import load_weights
from pagedmoe.models.loading.task import Task
from pagedmoe.models.model import Model
from pagedmoe.models.step.forward import Batch, Caches, describe_kv, forward
from pagedmoe.models.weights.checkpoint import Checkpoint
from pagedmoe.models.weights.source import DEFAULT_MODEL, ModelSource, open_model

WINDOW = 512


class WithGgufExperts(Checkpoint):
    def __init__(self, source: ModelSource, path: Path) -> None:
        super().__init__(source.fetch(source.architecture), source.architecture)
        self.tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors if "_exps" in tensor.name}
        (self.kind,) = {tensor.tensor_type for tensor in self.tensors.values()}
        sizes = np.sum([(tensor.n_bytes, tensor.n_elements) for tensor in self.tensors.values()], 0)
        self.bits = 8 * sizes[0] / sizes[1]

    def read_expert(self, layer: int, expert: int, width: slice | None = None) -> list[np.ndarray]:
        names = (f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up", "down"))
        return [gguf.dequantize(self.tensors[name].data[expert], self.kind) for name in names]


def load(source: ModelSource, weights: Checkpoint, expert_dtype: str | None = None) -> Model:
    task = Task(ModelOptions(dtype="float32", expert_dtype=expert_dtype))
    return load_weights(describe_here(plan_here(source.architecture, task)), weights)[0]


def log_probabilities(model: Model, windows: np.ndarray) -> Iterator[np.ndarray]:
    pages = WINDOW // page_size(model.backend)
    kv = tuple(jax.numpy.zeros_like(cache) for cache in describe_kv(model.deployment, [pages]))
    caches, table = Caches(kv, None), np.arange(pages, dtype=np.int32)[None]

    @jax.jit(compiler_options=COMPILER_OPTIONS)
    def step(decoder: object, store: object, caches: Caches, tokens: jax.Array) -> jax.Array:
        batch = Batch(tokens, np.int32([0, WINDOW]), np.int32([WINDOW]), (table,))
        hidden, *_ = forward(decoder, store, caches, jax.tree.map(jax.numpy.asarray, batch), model.backend)
        return jax.nn.log_softmax(decoder.logits(hidden))

    for tokens in windows:
        yield np.asarray(step(model.decoder, model.experts, caches, tokens))


def read_text(path: Path) -> str:
    if path.suffix != ".jsonl":
        return path.read_text()
    return "\n\n".join("\n".join(json.loads(line).values()) for line in path.read_text().splitlines())


def read_windows(path: Path, source: ModelSource, most: int) -> np.ndarray:
    tokens = np.int32(source.tokenizer.encode(read_text(path)))
    return tokens[: min(len(tokens) // WINDOW, most) * WINDOW].reshape(-1, WINDOW)


def with_error(values: np.ndarray, digits: int) -> str:
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / np.sqrt(len(values)):.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Plain text, or JSON lines whose values are joined.")
    parser.add_argument("gguf", type=Path, nargs=2, help="The model with its experts in Q8_0, and in Q4_0.")
    parser.add_argument("--windows", type=int, default=32, help=f"The most, of {WINDOW} tokens each.")
    options, source = parser.parse_args(), open_model(DEFAULT_MODEL)
    windows, own = read_windows(options.text, source, options.windows), source.open_checkpoint()
    reference = list(log_probabilities(load(source, own), windows))

    def scores(model: Model) -> np.ndarray:
        """Each window's mean divergence, and its share of positions with the same most likely token."""
        found = []
        for exact, other in zip(reference, log_probabilities(model, windows), strict=True):
            found.append([(np.exp(exact) * (exact - other)).sum(1).mean(), (exact.argmax(1) == other.argmax(1)).mean()])
            print(len(found), found[-1], file=sys.stderr)
        return np.transpose(found)

    print(f"measured on {len(windows)} windows of {WINDOW} tokens; ± is the standard error over windows\n")
    print("| experts | bits a weight | KL divergence, millinats | same top token | difference in KL |")
    print("|---|--:|--:|--:|--:|")
    for name, path in zip(EXPERT_DTYPES, options.gguf, strict=True):
        peer = WithGgufExperts(source, path)
        theirs, ours = scores(load(source, peer)), scores(model := load(source, own, name))
        bits = 32 * model.plan.demand.expert_bytes / model.plan.demand.unpacked_bytes
        rows = (peer.kind.name, peer.bits, theirs, ""), (name, bits, ours, with_error(1e3 * (ours - theirs)[0], 3))
        for label, size, (divergence, same), difference in rows:
            print(f"| {label} | {size:.2f} | {with_error(1e3 * divergence, 3)} | {same.mean():.1%} | {difference} |")
        del model


if __name__ == "__main__":
    main()
