"""The native CPU kernels for LoRA's products and for training attention."""

import jax.numpy as jnp
import pytest

from pagedmoe.models.machine.backends import choose_backend
from pagedmoe.models.weights.source import open_model
from support.kernel_cases import GROUP_SIZES
from support.train_kernel_cases import check_flash_attention, check_grouped_matmul


@pytest.fixture(scope="module")
def native():
    backend = choose_backend("cpu", "", open_model("granite-3.1-1b-a400m").architecture, jnp.dtype(jnp.bfloat16))
    if "no C++ compiler" in backend.reason:
        pytest.skip(backend.reason)
    assert backend.name == "native", backend.reason
    return backend


@pytest.mark.parametrize(("sizes", "rank"), [(GROUP_SIZES["skewed"], 8), ([0, 2, 0], 3)], ids=str)
def test_native_low_rank_products(native, sizes, rank):
    check_grouped_matmul(native, sizes, rank=rank, wide=96, dtype=jnp.bfloat16)


@pytest.mark.parametrize(("lengths", "kv_heads", "window"), [([1, 270, 30], 2, None), ([33, 200], 1, 50)], ids=str)
def test_native_flash_attention(native, lengths, kv_heads, window):
    check_flash_attention(native, lengths, heads=4, kv_heads=kv_heads, head_size=64, dtype=jnp.bfloat16, window=window)
