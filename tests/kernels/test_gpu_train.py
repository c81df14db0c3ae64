import jax.numpy as jnp
import pytest

from pagedmoe.kernels import expert_train, flash_attention, grouped_matmul
from pagedmoe.kernels.numerics import GELU_TANH, SILU
from support.gpu import GPU, interpreted, slow
from support.kernel_cases import GROUP_SIZES
from support.train_kernel_cases import check_expert_train, check_flash_attention, check_grouped_matmul

BF16 = jnp.bfloat16


@pytest.mark.parametrize(
    ("sizes", "width", "hidden", "activation"),
    [
        (GROUP_SIZES["skewed"], 64, 128, SILU),
        slow(GROUP_SIZES["single_row"], 704, 64, GELU_TANH),
        slow([130, 0, 70], 128, 320, GELU_TANH),  # Blocks of 128 rows, and more steps than stages.
    ],
    ids=str,
)
def test_expert_train(sizes, width, hidden, activation):
    with interpreted():
        check_expert_train(GPU, sizes, width=width, hidden=hidden, dtype=BF16, activation=activation)


@pytest.mark.parametrize(
    ("sizes", "rank", "wide"),
    [
        (GROUP_SIZES["skewed"], 8, 128),
        (GROUP_SIZES["single_row"], 64, 704),
        slow(GROUP_SIZES["empty"], 1, 64),
        slow([400, 0, 70], 72, 48),  # Blocks of 128 rows, two tiles of rank, and the narrowest swizzle.
        slow([0, 70], 192, 256),  # The gradient of an expert's matrix.
    ],
    ids=str,
)
def test_grouped_matmul(sizes, rank, wide):
    with interpreted():
        check_grouped_matmul(GPU, sizes, rank=rank, wide=wide, dtype=BF16)


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "head_size", "window"),
    [
        ([1, 200, 30], 4, 2, 64, None),
        ([100, 28], 1, 1, 512, 40),
        slow([380], 2, 1, 128, 200),
        slow([70, 130], 2, 1, 256, None),
        slow([128], 1, 1, 192, 1),
        slow([90], 1, 1, 384, None),
    ],
    ids=str,
)
def test_flash_attention(lengths, heads, kv_heads, head_size, window):
    with interpreted():
        check_flash_attention(
            GPU, lengths, heads=heads, kv_heads=kv_heads, head_size=head_size, dtype=BF16, window=window
        )


def test_unsupported_names_its_cause():
    assert "float32" in expert_train.unsupported(768, 2048, jnp.float32, GPU)
    assert "float32" in grouped_matmul.unsupported(8, 2048, jnp.float32, GPU)
    assert "44" in grouped_matmul.unsupported(8, 44, BF16, GPU)
    assert "80" in flash_attention.unsupported(32, 4, 80, BF16, GPU)
    assert grouped_matmul.unsupported(1, 704, BF16, GPU) is None
