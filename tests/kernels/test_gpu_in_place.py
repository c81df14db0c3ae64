"""Over a coherent link, the expert kernels read missing experts from the pool and leave them in their slots."""

import dataclasses

import jax
import jax.numpy as jnp

from pagedmoe.kernels.chips import gpu_chip
from pagedmoe.models.trials import in_place
from pagedmoe.models.trials.arrays import AnyDevice
from pagedmoe.models.trials.attempt import attempt
from pagedmoe.models.trials.routed import routed_case
from pagedmoe.models.weights.source import open_model
from pagedmoe.paging.pools.buffers import Memories
from support.gpu import GPU, interpreted


def test_they_and_their_slots_give_the_bits_of_resident_experts():
    """Packed ones, whose records take a path of their own to the slots."""
    qwen = open_model("qwen3-30b-a3b").architecture
    small = dataclasses.replace(qwen, hidden=256, moe=dataclasses.replace(qwen.moe, experts=3, top_k=2, width=128))
    backend = dataclasses.replace(GPU, chip=gpu_chip("9.0", coherent_link=True)._replace(cores=1))
    device = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "device"), jax.P())
    rig = AnyDevice(jnp.dtype("bfloat16"), backend, Memories(device, device.with_memory_kind("pinned_host")))
    case = in_place.in_place_case(routed_case(small, 4, in_place.PLAN, backend, "packed"))
    with interpreted():
        assert attempt(case, "small", rig, "compared").error is None
