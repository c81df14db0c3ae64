"""The modules that put trained factors into a decoder."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..kernels.numerics import einsum
from ..models.adapter import EXPERTS_DOWN, EXPERTS_GATE_UP
from ..models.decoder import Decoder
from .factors import Pair, Stacked
from .settings import LoraSettings


class Lora(nnx.Module):
    """One target's factors, with the scale folded into B."""

    def __init__(self, factors: Pair, dropout: float, keys: jax.Array | None) -> None:
        self.factors = nnx.data(factors)
        self.dropout = dropout
        self.keys = nnx.data(keys)  # One for each row of the batch, so that a mask does not depend on other rows.

    def dropout_mask(self, tokens: int, dtype: np.dtype) -> jax.Array | None:
        """Multiplies the input [T, inputs]."""
        if self.keys is None:
            return None
        shape = (tokens // len(self.keys), self.factors.a.shape[-1])
        keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.dropout, shape))(self.keys)
        return keep.reshape(tokens, -1).astype(dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        mask = self.dropout_mask(len(x), x.dtype)
        a, b = (factor.astype(x.dtype) for factor in self.factors)
        low = einsum("ti,ri->tr", x if mask is None else x * mask, a)
        return einsum("tr,ro->to", low.astype(x.dtype), b)


class ExpertLora(nnx.Module):
    def __init__(self, gate_up: Lora | None, down: Lora | None) -> None:
        self.gate_up = nnx.data(gate_up)
        self.down = nnx.data(down)


def with_lora(decoder: Decoder, factors: Stacked, lora: LoraSettings, row_keys: jax.Array | None) -> Decoder:
    """A copy of `decoder` that shares its arrays. Dropout is on if there are `row_keys`."""
    decoder = nnx.clone(decoder)
    row_keys = row_keys if lora.lora_dropout else None
    for (module, layers), pairs in zip(decoder.stacks(), factors, strict=True):
        adapters = {}
        for name, adapted in lora.adapted(decoder.architecture, layers[0]).items():
            keys = None if row_keys is None else _target_keys(row_keys, layers, name)
            scale = adapted.scale / (1 if keys is None else 1 - lora.lora_dropout)
            adapters[name] = Lora(Pair(pairs[name].a, pairs[name].b * scale), lora.lora_dropout, keys)
        if module.moe is not None:
            module.moe.adapter = ExpertLora(adapters.pop(EXPERTS_GATE_UP, None), adapters.pop(EXPERTS_DOWN, None))
        for name, adapter in adapters.items():
            functools.reduce(getattr, name.split("."), module).adapter = adapter
    return decoder


def _target_keys(row_keys: jax.Array, layers: range, name: str) -> jax.Array:
    """[layers, rows]"""
    sites = jnp.array([zlib.crc32(f"{layer}.{name}".encode()) for layer in layers], jnp.uint32)
    return jax.vmap(lambda site: jax.vmap(lambda key: jax.random.fold_in(key, site))(row_keys))(sites)
