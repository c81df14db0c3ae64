"""Runs one sequence through `forward`, with no engine, to get at its logits."""

import dataclasses

import jax
import numpy as np

from pagedmoe.kernels.backend import COMPILER_OPTIONS
from pagedmoe.kernels.paged_attention import page_size
from pagedmoe.models.inference import Batch, forward, new_caches
from pagedmoe.models.loading import ModelOptions, load_model, local_target
from pagedmoe.models.source import open_model


def load(folder, backend=None, dtype="float32", **options):
    source, options = open_model(str(folder)), ModelOptions(dtype=dtype, **options)
    target = local_target(source.architecture, options)
    target = dataclasses.replace(target, backend=backend or target.backend)
    return load_model(source, target, lambda architecture, demand: demand, options)


@jax.jit(static_argnums=4, donate_argnums=2, compiler_options=COMPILER_OPTIONS)
def _step(decoder, store, caches, batch, backend, bank):
    hidden, caches, traffic = forward(decoder, store, caches, batch, backend, bank)
    return decoder.logits(hidden), caches, traffic


class Stepper:
    def __init__(self, model, max_tokens=64, bank=None, adapter=-1):
        pages, kinds = -(-max_tokens // page_size(model.backend)), len(model.architecture.attention_kinds)
        self.model, self.length, self.traffic = model, 0, []
        self.bank, self.adapters = bank, np.array([adapter], np.int32)
        self.caches = new_caches(model, [pages] * kinds)
        self.tables = (np.arange(pages, dtype=np.int32)[None, ::-1],) * kinds

    def feed(self, tokens, bucket=None):
        """The logits of `tokens`, from one step padded to `bucket` tokens."""
        self.length += len(tokens)
        padded = np.pad(np.array(tokens, np.int32), (0, (bucket or len(tokens)) - len(tokens)))
        batch = Batch(
            padded, np.array([0, len(tokens)], np.int32), np.array([self.length], np.int32), self.tables, self.adapters
        )
        model = self.model
        logits, self.caches, traffic = _step(model.decoder, model.experts, self.caches, batch, model.backend, self.bank)
        self.traffic.append(jax.device_get(traffic))
        return np.asarray(logits)[: len(tokens)]


def prefill_then_decode(model, tokens):
    """The logits of all `tokens`: two prefill chunks, the second padded, then cached decode."""
    stepper = Stepper(model)
    chunks = [stepper.feed(tokens[:16]), stepper.feed(tokens[16:27], bucket=16)]
    return np.concatenate(chunks + [stepper.feed([token]) for token in tokens[27:]])
