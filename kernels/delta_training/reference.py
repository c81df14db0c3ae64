"""The delta rule as it is defined, which JAX differentiates. The chunks only bound its memory."""

from functools import partial

import jax
from jax import lax

from ..delta_rule.inputs import take_token
from . import xla


def _token_after_token(state: jax.Array, *chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
    return lax.scan(lambda state, token: take_token(state, *token), state, chunk)


recur = partial(xla.recur, advance=_token_after_token)
