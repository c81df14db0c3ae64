"""What the expert training kernels read and write."""

from typing import NamedTuple

import jax


class Inputs(NamedTuple):
    rows: jax.Array  # [B, M, H]
    gate_shift: jax.Array  # [B, M, F]
    up_shift: jax.Array  # [B, M, F]


class Forward(NamedTuple):
    out: jax.Array  # [B, M, H]
    inner: jax.Array  # [B, M, F]


class Backward(NamedTuple):
    d_rows: jax.Array  # [B, M, H] d_gate @ Wgate + d_up @ Wup
    d_gate: jax.Array  # [B, M, F] also the cotangent of `gate_shift`.
    d_up: jax.Array  # [B, M, F] also the cotangent of `up_shift`.
    inner: jax.Array  # [B, M, F] as in the forward pass, for the gradient of down's factors.
    d_inner: jax.Array  # [B, M, F] d_out @ Wdown + d_inner_shift. Its product with `inner` is the router's gradient.
