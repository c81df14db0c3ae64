"""Runs one sequence through `forward`, with no engine, to get at its logits."""

import jax
import jax.numpy as jnp
import numpy as np

from pagedmoe.kernels.backend import COMPILER_OPTIONS
from pagedmoe.kernels.paged_attention import page_size
from pagedmoe.models.loading import load as loading
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.loading.plan import plan
from pagedmoe.models.loading.task import Task
from pagedmoe.models.lora.bank import bank_specs
from pagedmoe.models.machine.hardware import survey
from pagedmoe.models.machine.machine import Machine
from pagedmoe.models.state import Blocks
from pagedmoe.models.step.forward import (
    Batch,
    Caches,
    cache_specs,
    describe_caches,
    forward,
    slot_maker,
    whole_activity,
)
from pagedmoe.models.weights.source import open_model
from support.planning import with_kernels


def load(folder, backend=None, dtype="float32", mesh="data=1", **options):
    source, task = open_model(str(folder)), Task(ModelOptions(dtype=dtype, mesh=mesh, **options))
    if backend is None:
        deployment = loading.plan_here(source.architecture, task)
    else:
        deployment = plan(source.architecture, with_kernels(backend, Machine.of(survey())), task)
    return loading.load(deployment, source, task.options.random_weights)


@jax.jit(static_argnums=4, donate_argnums=2, compiler_options=COMPILER_OPTIONS)
def _step(decoder, store, caches, batch, backend, bank):
    def on_device(decoder, store, caches, batch, bank):
        hidden, caches, activity = forward(decoder, store, caches, batch, backend, bank)
        return decoder.logits(hidden), caches, whole_activity(layout, activity)

    layout = decoder.layout
    by_rank, cached = layout.named_spec("tokens"), cache_specs(layout)
    specs = decoder.specs, layout.named_spec("pager"), cached, by_rank, bank_specs(bank, layout)
    return layout.run(on_device, specs, (by_rank, cached, jax.P()))(decoder, store, caches, batch, bank)


class Stepper:
    """On a mesh, each rank has a sequence of its own."""

    def __init__(self, model, max_tokens=64, bank=None, adapter=-1):
        pages, kinds = -(-max_tokens // page_size(model.backend)), len(model.architecture.mixers)
        self.model, self.ranks, self.length, self.traffic = model, model.mesh.ranks, 0, []
        self.bank, self.adapters = bank, np.resize(np.array(adapter, np.int32), self.ranks)
        slots = slot_maker(model)(model.experts, None) if model.plan.paged else None
        kv = describe_caches(model, [pages] * kinds).kv
        self.caches = Caches(tuple(jnp.zeros(x.shape, x.dtype, device=x.sharding) for x in kv), slots)
        self.pages = np.arange(pages, dtype=np.int32)[::-1]

    def feed(self, tokens, bucket=None):
        """The logits of `tokens`, [T] or [ranks, T], from one step padded to `bucket` tokens."""
        tokens, model = np.array(tokens, np.int32), self.model
        count = tokens.shape[-1]
        self.length += count
        padded = np.pad(tokens.reshape(self.ranks, -1), ((0, 0), (0, (bucket or count) - count))).ravel()
        starts, lengths = np.tile(np.int32([0, count]), self.ranks), np.full(self.ranks, self.length, np.int32)
        rows = (
            np.int32([0, self.length, 0]) if isinstance(x.state, Blocks) else self.pages
            for x in model.architecture.mixers
        )
        batch = Batch(padded, starts, lengths, tuple(np.tile(row, (self.ranks, 1)) for row in rows), self.adapters)
        logits, self.caches, traffic = _step(model.decoder, model.experts, self.caches, batch, model.backend, self.bank)
        self.traffic.append(jax.device_get(traffic))
        return np.asarray(logits).reshape(*tokens.shape[:-1], -1, logits.shape[1])[..., :count, :]


def prefill_then_decode(model, tokens):
    """The logits of all `tokens`: two prefill chunks, the second padded, then cached decode."""
    stepper = Stepper(model)
    chunks = [stepper.feed(tokens[:16]), stepper.feed(tokens[16:27], bucket=16)]
    return np.concatenate(chunks + [stepper.feed([token]) for token in tokens[27:]])
