"""A unit's weights out of the model, and back into it, as pure functions. `number` is a layer's, and may be traced."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...kernels.numerics import to_storage
from ...models.architecture import EXPERT_MATRICES
from ...models.model import Model
from ...models.parallel.spreading import spread, unspread
from ...paging.stream.training import ExpertStream, LayerRows
from ..frozen import Frozen
from .rounding import rounded_bits
from .units import Kind, Weights


def take(kind: Kind, frozen: Frozen, number: jax.Array) -> Weights:
    """In their storage types."""
    layout, backend = frozen.decoder.layout, frozen.decoder.backend
    held = {path: parameter.get_value() for path, parameter in kind.parameters(frozen.decoder).items()}
    if kind.stack is not None:
        held = {path: stack[_rank_among(kind.units, number)] for path, stack in held.items()}
    if EXPERT_MATRICES[0] in kind.weights:

        def own_experts(stream: ExpertStream, layer: jax.Array) -> Any:
            return list(jnp.unstack(stream.layer(layer, backend), axis=1))

        run = layout.run(
            own_experts, (frozen.specs.stream, jax.P()), layout.spec(kind.weights[EXPERT_MATRICES[0]].axes)
        )
        experts = run(frozen.stream, _rank_among(layout.architecture.expert_layers, number))
        held |= zip(EXPERT_MATRICES, experts, strict=True)
    return {path: unspread(layout, x[None], kind.weights[path].axes, number[None])[0] for path, x in held.items()}


def place(
    kind: Kind, model: Model, stream: ExpertStream | None, held: Weights, weights: Weights, number: Any, seed: jax.Array
) -> tuple[Weights, LayerRows | None]:
    """The arrays `held` by `Kind.parameters` with the rounded `weights` in them, and the rows for `with_layer`.

    `model` and `stream` may be only described.
    """
    layout, stored = model.layout, {}
    for path, values in weights.items():
        axes, own_dtype, _ = kind.weights[path]
        if (own_dtype or model.dtype) != jnp.float32:
            values = rounded_bits(values, seed ^ np.uint32(zlib.crc32(path.encode())))
            values = to_storage(values, model.backend.storage_dtype(model.dtype))
        stored[path] = spread(layout, values[None], axes, number[None])[0]
    if kind.stack is None:
        return stored, None
    row = _rank_among(kind.units, number)
    held = {path: lax.dynamic_update_index_in_dim(stack, stored[path], row, 0) for path, stack in held.items()}
    if stream is None or EXPERT_MATRICES[0] not in stored:
        return held, None
    specs = layout.spec(kind.weights[EXPERT_MATRICES[0]].axes), layout.named_spec("pager")
    run = layout.run(lambda *matrices: stream.rows_of(jnp.stack(matrices, 1)), *specs)
    return held, run(*(stored[path] for path in EXPERT_MATRICES))


def _rank_among(layers: tuple[Any, ...], number: jax.Array) -> jax.Array:
    return (np.array(layers, np.int32) < number).sum(dtype=jnp.int32)
