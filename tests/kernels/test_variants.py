"""Sinks, latents and the clamped activation, on every back end."""

import contextlib
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernel_figures.transfers import count_transfers
from pagedmoe.common.child import call_in_child
from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.chips import gpu_chip
from pagedmoe.kernels.gpu.attention import Tiling
from pagedmoe.kernels.numerics import FP8
from pagedmoe.kernels.paged_attention import cache_width, page_size, paged_attention
from pagedmoe.kernels.paged_attention.sequences import Sequences
from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.parallel.layout import Layout
from pagedmoe.models.parallel.mesh import MeshShape
from pagedmoe.models.weights.source import open_model
from support import gpu, tpu
from support.kernel_cases import CLAMPED, check_expert_ffn, check_paged_attention
from support.train_kernel_cases import check_expert_train, check_flash_attention

BF16 = jnp.bfloat16
PALLAS = {"hopper": (gpu, gpu.GPU), "ampere": (gpu, gpu.AMPERE), "tpu": (tpu, tpu.TPU)}


@pytest.fixture(params=["reference", "xla", "native", *(pytest.param(x, marks=pytest.mark.slow) for x in PALLAS)])
def backend(request):
    module, backend = PALLAS.get(request.param, (None, Backend(request.param, "cpu")))
    if request.param == "native":
        backend = choose_backend("cpu", "cpu", open_model("gpt-oss-20b").architecture, BF16)
        assert backend.name == "native"
    with module.interpreted() if module else contextlib.nullcontext():
        yield backend


@pytest.mark.parametrize("window", [None, 20])
def test_sinks_in_serving(backend, window):
    """The first sequence is long enough for a GPU to split its keys, and the second fills more than one tile."""
    sizes = {"heads": 6, "kv_heads": 2, "head_size": 64, "dtype": BF16}
    check_paged_attention(backend, [(1, 300), (23, 30)], **sizes, window=window, sinks=True)


@pytest.mark.parametrize(("model", "tensor"), [("gpt-oss-120b", 8), ("qwen3.5-27b", 4), ("deepseek-v3", 1)])
def test_a_tpus_caches_fill_whole_tiles(model, tensor):
    for mixer in Layout(open_model(model).architecture, MeshShape(tensor=tensor)).local.mixers:
        *_, rows, lanes = mixer.state.describe(2, 3, BF16, tpu.TPU).shape
        assert rows % 8 == lanes % 128 == 0


@pytest.mark.parametrize("kv_heads", [1, 3])
def test_the_heads_that_pad_a_tpus_cache_change_nothing(kv_heads):
    sizes = {"heads": 2 * kv_heads, "kv_heads": kv_heads, "head_size": 64, "dtype": BF16}
    check_paged_attention(Backend("xla", "tpu"), [(1, 70), (5, 9)], **sizes, sinks=True)


def test_sinks_in_training(backend):
    check_flash_attention(backend, [70, 40], heads=2, kv_heads=1, head_size=64, dtype=BF16, window=20, sinks=True)


@pytest.mark.parametrize(("latent", "kv_dtype"), [(512, None), (128, FP8), (512, FP8)])
def test_latents(backend, latent, kv_dtype):
    sizes = {"heads": 20, "kv_heads": 1, "head_size": latent + 64, "dtype": BF16}
    check = partial(check_paged_attention, backend, [(1, 200), (4, 9)], **sizes, latent=latent, kv_dtype=kv_dtype)
    if backend == gpu.GPU and latent > 256:  # A warpgroup that waits for another holds one of XLA's threads.
        call_in_child(gpu.interpret, check, time_limit=300, environment={"PJRT_NPROC": "8"})
    else:
        check()


@pytest.mark.parametrize("generation", ["8.0", "8.6", "9.0", "10.0", "12.0"])
def test_every_gpu_has_a_stage_for_the_widest_heads(generation):
    for (head_size, latent), fp8 in itertools.product([(512, None), (576, 512)], [False, True]):
        assert Tiling.of(gpu_chip(generation), head_size, fp8, latent=latent).stages >= 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", [gpu.GPU, tpu.TPU], ids=str)
def test_decoding_moves_little_more_than_the_latents(backend):
    """By the kernels' own copies, for 16 streams of 4,096 tokens and 16 heads."""
    page = page_size(backend)
    table = np.arange(16 * 4096 // page, dtype=np.int32).reshape(16, -1)
    indices = np.int32(0), Sequences(np.arange(17, dtype=np.int32), np.full(16, 4096, np.int32), table)
    shapes = (16, 16, 576), (1, table.size, 1, page, cache_width(576, 1, backend))
    attend = partial(paged_attention, scale=0.1, window=None, latent=512, backend=backend)
    jaxpr = jax.make_jaxpr(attend)(*(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes), *indices)
    moved = sum(count.bytes_moved for count in count_transfers(jaxpr, [None, None, *jax.tree.leaves(indices)]))
    print(f"{backend}: {moved / (16 * 4096 * 576 * 2):.3f}")
    assert 1 <= moved / (16 * 4096 * 576 * 2) <= 1.2


def test_the_clamped_activation(backend):
    for check in check_expert_ffn, check_expert_train:
        check(backend, [3, 0, 9], width=64, hidden=128, dtype=BF16, activation=CLAMPED)
