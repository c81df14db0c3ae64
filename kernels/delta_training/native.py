"""The sweeps on a CPU."""

import jax

from .. import native
from ..delta_rule.native import unsupported as unsupported
from .sweeps import Sweep, Sweeper


def _onward(sweep: Sweep) -> list[jax.Array]:
    return native.call("sweep_onward", sweep, (), [sweep.result] * 2)


def _back(sweep: Sweep, d_out: jax.Array) -> list[jax.Array]:
    return native.call("sweep_back", [*sweep, d_out], (), [sweep.result])


recur = Sweeper(_onward, _back).recur
