"""A prefill's later waves on a GPU, each half of which is copied by the kernels that compute the half before."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from pagedmoe.kernels.chips import H100
from pagedmoe.models.trials import pager
from pagedmoe.models.trials.arrays import AnyDevice
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.pools.buffers import Memories
from support.gpu import GPU, interpreted, slow


@pytest.mark.parametrize("shifted", [False, slow(True)])
def test_they_give_the_bits_of_resident_experts(shifted, monkeypatch):
    qwen = open_model("qwen3-30b-a3b").architecture
    small = dataclasses.replace(qwen, hidden=64, moe=dataclasses.replace(qwen.moe, experts=8, top_k=2, width=64))
    backend = dataclasses.replace(GPU, chip=H100._replace(cores=1), expert_forms=("split",))
    rig = AnyDevice(jnp.dtype("bfloat16"), backend, Memories.of(jax.devices()[0]))
    monkeypatch.setattr(pager, "LAYERS", 1)
    monkeypatch.setattr(pager, "STEPS", 2)
    _, prefill = pager.pager_cases(small, backend, shifted)
    with interpreted():
        assert pager.run_pager(prefill, rig)[0] == 0
