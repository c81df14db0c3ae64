import jax.numpy as jnp
import pytest

from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.numerics import GELU_TANH
from support.kernel_cases import GROUP_SIZES
from support.train_kernel_cases import check_expert_train, check_flash_attention, check_grouped_matmul

XLA, REFERENCE = Backend("xla", "cpu"), Backend("reference", "cpu")


@pytest.mark.parametrize(
    ("backend", "dtype"), [(XLA, jnp.float32), (XLA, jnp.bfloat16), (REFERENCE, jnp.float32)], ids=str
)
class TestTrainingKernels:
    def test_expert_passes(self, backend, dtype):
        check_expert_train(backend, GROUP_SIZES["skewed"], width=44, hidden=32, dtype=dtype, activation=GELU_TANH)

    @pytest.mark.parametrize("rank", [3, 160], ids=["a factor", "an expert's matrix"])
    def test_grouped_products(self, backend, dtype, rank):
        check_grouped_matmul(backend, GROUP_SIZES["skewed"], rank=rank, wide=44, dtype=dtype)

    def test_flash_attention(self, backend, dtype):
        window = 100 if dtype == jnp.float32 else None
        check_flash_attention(backend, [1, 270, 30], heads=4, kv_heads=2, head_size=16, dtype=dtype, window=window)
