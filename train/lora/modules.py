"""The modules that put trained factors into a decoder."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ...kernels.numerics import einsum
from ...models.lora.adapter import EXPERTS_DOWN, EXPERTS_GATE_UP, layer_targets
from ...models.network.decoder import Decoder
from ...models.parallel.layout import Layout
from ..experts import Changes, Pair
from ..settings import Adapted, LoraSettings
from .factors import Stacked


@jax.custom_vjp
def _project(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """float32 `x @ matrix.T`. Autodiff would widen `matrix` to meet a float32 cotangent, at half the speed or less."""
    return einsum("ti,oi->to", x, matrix)


def _project_back(operands: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, matrix), d_y = operands, d_y.astype(operands[0].dtype)
    return einsum("to,oi->ti", d_y, matrix).astype(x.dtype), einsum("to,ti->oi", d_y, x).astype(x.dtype)


_project.defvjp(lambda *operands: (_project(*operands), operands), _project_back)


class Lora(nnx.Module):
    def __init__(self, factors: Pair, adapted: Adapted, layout: Layout, dropout: float, keys: jax.Array | None) -> None:
        self.factors = nnx.data(factors)
        self.adapted, self.layout, self.dropout = adapted, layout, dropout
        self.keys = nnx.data(keys)  # One for each row of the batch, so that a mask does not depend on other rows.

    def scaled(self) -> Pair:
        """With the scale, and dropout's correction, in B. Done a layer at a time, this copies little."""
        target, rank, scale = self.adapted
        a, b = map(self.layout.gathered, self.factors, target.axes(rank))
        return Pair(a, b * (scale / (1 if self.keys is None else 1 - self.dropout)))

    def dropout_mask(self, tokens: int, dtype: np.dtype) -> jax.Array | None:
        """Ones and zeros [T, inputs]. A device takes its columns from the whole mask, which no mesh then changes."""
        if self.keys is None:
            return None
        shape = (tokens // len(self.keys), self.adapted.target.inputs)
        keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.dropout, shape))(self.keys)
        keep = self.layout.own_columns(keep.reshape(tokens, -1), self.adapted.target.input_axis)
        # A TPU would otherwise draw the mask again inside each product that reads it, and compile several times longer.
        return jax.lax.optimization_barrier(keep).astype(dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        mask = self.dropout_mask(len(x), x.dtype)
        a, b = (factor.astype(x.dtype) for factor in self.scaled())
        return _project(_project(x if mask is None else x * mask, a).astype(x.dtype), b.T)


class ExpertLora(nnx.Module):
    def __init__(self, gate_up: Lora | None, down: Lora | None) -> None:
        self.gate_up = nnx.data(gate_up)
        self.down = nnx.data(down)

    def __call__(self, x: jax.Array) -> Changes:
        both = self.gate_up, self.down
        gate_up, down = (lora and lora.scaled() for lora in both)
        return Changes(gate_up, down, masks=tuple(lora and lora.dropout_mask(len(x), x.dtype) for lora in both))


def with_lora(decoder: Decoder, factors: Stacked | None, lora: LoraSettings, row_keys: jax.Array | None) -> Decoder:
    """A copy of `decoder` that shares its arrays. No `factors` give the base model. `row_keys` turn dropout on."""
    decoder, architecture = nnx.clone(decoder), decoder.architecture
    row_keys = row_keys if lora.lora_dropout else None
    for (module, layers), pairs in zip(
        decoder.stacks(), factors or [{}] * len(architecture.stacked_layers), strict=True
    ):
        adapters = {}
        for name, adapted in lora.adapted(architecture, layers[0]).items() if pairs else ():
            keys = None if row_keys is None else _target_keys(row_keys, layers, name)
            adapters[name] = Lora(pairs[name], adapted, decoder.layout, lora.lora_dropout, keys)
        if module.moe is not None:
            module.moe.adapter = ExpertLora(adapters.get(EXPERTS_GATE_UP), adapters.get(EXPERTS_DOWN))
        for name, target in layer_targets(architecture, layers[0]).items():
            if target.experts is None:
                linear: Any = functools.reduce(getattr, name.split("."), module)
                linear.adapter = adapters.get(name)
    return decoder


def _target_keys(row_keys: jax.Array, layers: tuple[int, ...], name: str) -> jax.Array:
    """[layers, rows]"""
    sites = jnp.array([zlib.crc32(f"{layer}.{name}".encode()) for layer in layers], jnp.uint32)
    return jax.vmap(lambda site: jax.vmap(lambda key: jax.random.fold_in(key, site))(row_keys))(sites)
