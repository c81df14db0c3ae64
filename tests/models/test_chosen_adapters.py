"""Each way to multiply a step's rows by their own adapters, against one row at a time in NumPy."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.expert_ffn.groups import dispatch, group_by_expert
from pagedmoe.models.lora import chosen
from pagedmoe.models.lora.adapter import Adapter, Factors
from pagedmoe.models.lora.bank import BASE, Places, stack_adapters
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.network.linear import LowRank
from pagedmoe.models.parallel.layout import Layout
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from support.kernel_cases import assert_close

BF16 = jnp.bfloat16
LAYER, PLACES, EXPERTS, RANK, INPUTS, OUTPUTS = 1, 3, 12, 4, 64, 128
TOKEN_PLACES = np.int32([2, BASE, 0, 2, 1, 0, 0, BASE, 1])
WHOLE = types.SimpleNamespace(gathered=lambda values, axes: values)


def expected(x, a, b):
    return (a.astype(float) @ x.astype(float)).astype(BF16).astype(float) @ b.astype(float)


def drawn(rng, *leading):
    a, b = (rng.normal(size=(2, PLACES, *leading, RANK, size)).astype(BF16) for size in (INPUTS, OUTPUTS))
    a[LAYER, 0] = np.nan  # Only its own tokens may suffer from it.
    return a, b


def in_layer(kind, factors, places, backend):
    held = Places(*(jnp.asarray(x.view(backend.storage_dtype(BF16))) for x in factors), np.ones((2, PLACES), bool))
    used = np.isin(np.arange(PLACES), places)
    return jax.tree.map(lambda x: x[LAYER], kind(held, jnp.asarray(places), used, WHOLE, ((), ())))


def check(actual, x, factors, place):
    if place == BASE:
        assert not actual.any()
    elif place == 0:
        assert np.isnan(actual).all()
    else:
        assert_close(actual, expected(x, *factors), BF16)


@pytest.mark.parametrize("kind", [chosen._InTurn, chosen._Joined, chosen._ByRow])
def test_of_a_dense_matrix(kind):
    rng = np.random.default_rng(0)
    (a, b), x = drawn(rng), rng.normal(size=(len(TOKEN_PLACES), INPUTS)).astype(BF16)

    def both(x):
        own = in_layer(kind, (a, b), TOKEN_PLACES, Backend("xla", "gpu"))
        return own(x), own.each(LowRank(lambda x, a, _: x @ a.T, lambda low, _, b: low @ b), x).astype(jnp.float32)

    for out in jax.device_get(jax.jit(both)(x)):
        for token, place in enumerate(TOKEN_PLACES):
            check(out[token], x[token], (a[LAYER, place], b[LAYER, place]), place)


@pytest.mark.parametrize("tokens", [5, 9], ids=["fewer blocks than experts", "more"])
@pytest.mark.parametrize("kind", [chosen._InTurn, chosen._InPlace, chosen._Joined, chosen._ByRow])
def test_of_experts(kind, tokens, monkeypatch):
    monkeypatch.setattr(chosen, "_MOST_UNBRANCHED", 8)
    rng, backend, places = np.random.default_rng(0), Backend("xla", "gpu"), TOKEN_PLACES[:tokens]
    if kind is chosen._InPlace:
        backend = choose_backend("cpu", "cpu", open_model("qwen3-30b-a3b").architecture, BF16)
    (a, b), x = drawn(rng, EXPERTS), rng.normal(size=(tokens, INPUTS)).astype(BF16)
    ids = np.stack([rng.permutation([0, 5, 11])[:2] for _ in range(tokens)])
    ids[3, 0] = EXPERTS  # Another device's.
    groups = group_by_expert(ids, EXPERTS, 2)

    def run(x):
        return in_layer(kind, (a, b), places, backend).of_experts(dispatch(x, groups), groups, backend, parts=2)

    out = np.concatenate(jax.jit(run)(x), -1).reshape(-1, OUTPUTS).astype(np.float32)
    for token, choice in np.argwhere(ids < EXPERTS):
        own = LAYER, places[token], ids[token, choice]
        check(out[groups.pair_rows[token, choice]], x[token], (a[own], b[own]), places[token])


@pytest.mark.filterwarnings("ignore:overflow")
def test_no_scale_makes_the_banks_b_infinite():
    layout, b = Layout(open_model("granite-3.1-1b-a400m").architecture, MeshShape()), np.float32([[1e30, -1e30] * 512])
    adapter = Adapter({(0, "attention.q_proj"): Factors(np.ones((1, 1024), np.float32), b, 1e10)}, "huge")
    ((held,),) = map(dict.values, stack_adapters([adapter], layout, np.dtype(BF16), Backend("xla", "gpu")))
    np.testing.assert_array_equal(held.b[0, 0], np.sign(b) * float(jnp.finfo(BF16).max))
