"""The delta rule and its gradient as four passes over the tokens, which store no state in memory.

In a *sweep*, each head has a matrix S that starts as zeros. Its columns do not depend on each other, so a kernel can
keep each in registers or in a core's cache. A platform supplies two kinds, in which a token does

    onward:  S *= decay;  seen = probe @ S;  S += outer(key, value - feedback * seen);  out = query @ S
    back:    S += outer(query, d_out);  seen = probe @ S;  S += outer(key, value - feedback * seen);  S *= decay

`back` starts from the last token. The rule is one sweep onward, and the gradient of its state is one back. Those of
the queries and keys are sums along rows, so both sweeps are made again on the transposed matrices.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..delta_rule.inputs import Sizes, shared_heads

_NEGLIGIBLE = 2.0**-24  # A decay that leaves less of a state than float32's rounding does.


class Sweep(NamedTuple):
    """All is float32. An array may have fewer heads than `decay`, and then neighbouring heads share one."""

    probe: Any  # [T, heads, rows] as are the next two.
    key: Any
    query: Any
    value: Any  # [T, heads, columns] as is `d_out`.
    decay: Any  # [T, heads] as is the next.
    feedback: Any

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.decay.shape, self.value.shape[2]), jnp.float32)


class Sweeper(NamedTuple):
    onward: Callable[[Sweep], Sequence[jax.Array]]  # Gives `seen` and `out`.
    back: Callable[[Sweep, jax.Array], Sequence[jax.Array]]  # Takes `d_out`, and gives only `seen`.

    def recur(self, convolved: jax.Array, log_decay: jax.Array, strength: jax.Array, sizes: Sizes) -> jax.Array:
        heads = jax.checkpoint(partial(shared_heads, sizes=sizes))(convolved)
        return _recur(self, *heads, log_decay, strength)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(sweeper: Sweeper, *inputs: jax.Array) -> jax.Array:
    return _forward(sweeper, *inputs)[0]


def _forward(sweeper: Sweeper, *inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    q, k, v, log_decay, strength = inputs
    decay = jnp.exp(log_decay)
    seen, out = sweeper.onward(Sweep(k, k, q, strength[..., None] * v, decay, strength))
    return out, (q, k, v, decay, strength, seen, out)


def _backward(sweeper: Sweeper, saved: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[jax.Array, ...]:
    q, k, v, decay, strength, seen, out = saved
    (d_written,) = sweeper.back(Sweep(k, k, q, jnp.zeros_like(v[:, :1]), decay, strength), d_out)
    d_v, written, none = strength[..., None] * d_written, strength[..., None] * (v - seen), jnp.zeros_like(strength)
    by_reading, d_q = sweeper.onward(Sweep(d_v, written, d_out, k, decay, none))
    (by_writing,) = sweeper.back(Sweep(written, d_v, d_out, -k, decay, none), q)
    d_q, d_k = (x.reshape(*k.shape[:2], -1, k.shape[2]).sum(2) for x in (d_q, by_writing - by_reading))
    d_log_decay = _sums_ahead((d_out * out - d_v * v).sum(-1), decay > _NEGLIGIBLE)
    return d_q, d_k, d_v, d_log_decay, (d_written * (v - seen)).sum(-1)


def _sums_ahead(terms: jax.Array, continues: jax.Array) -> jax.Array:
    """Of each token's term and the later ones.

    That is a log-decay's gradient: scaling the state there scales all later outputs, less what the later values add.
    It is zero at a token that forgets the state. The sums start again there, so no rounding passes between examples.
    """

    def join(later: tuple[jax.Array, jax.Array], own: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return own[0] + jnp.where(own[1], later[0], 0), own[1] & later[1]

    return lax.associative_scan(join, (jnp.where(continues, terms, 0), continues), reverse=True)[0]


_recur.defvjp(_forward, _backward)
