import jax
import jax.numpy as jnp
import pytest

from pagedmoe.kernels.flash_attention import tpu as flash
from pagedmoe.kernels.grouped_matmul import tpu as grouped
from pagedmoe.kernels.numerics import GELU_TANH, SILU
from pagedmoe.kernels.tpu import blocks as tpu_blocks
from pagedmoe.kernels.tpu.common import VMEM_BUDGET
from support.kernel_cases import GROUP_SIZES
from support.tpu import TPU, interpreted, slow
from support.train_kernel_cases import check_expert_train, check_flash_attention, check_grouped_matmul

BF16, F32 = jnp.bfloat16, jnp.float32


@pytest.mark.parametrize(
    ("sizes", "width", "dtype", "activation"),
    [("skewed", 704, BF16, GELU_TANH), slow("single_row", 64, F32, SILU), slow("empty", 192, BF16, SILU)],
)
def test_expert_train(sizes, width, dtype, activation):
    with interpreted():
        check_expert_train(TPU, GROUP_SIZES[sizes], width=width, hidden=128, dtype=dtype, activation=activation)


@pytest.mark.parametrize(
    ("width", "budget", "options"), [(256, 5 << 19, {"cores": 2}), slow(192, 5 << 17, {"dma": "eager"})]
)
def test_expert_train_in_tiles(monkeypatch, width, budget, options):
    monkeypatch.setattr(tpu_blocks, "VMEM_BUDGET", budget)
    assert tpu_blocks.choose_tile(tpu_blocks.Counts(3, 7, 3), 128, width, 128, F32).width < width
    with interpreted(**options):
        check_expert_train(TPU, [1, 0, 70], width=width, hidden=128, dtype=F32)


@pytest.mark.parametrize(
    ("sizes", "rank", "wide", "dtype", "cores"),
    [
        ([0, 1, 300, 0, 17], 8, 704, BF16, 2),
        slow(GROUP_SIZES["single_row"], 1, 64, F32, 1),
        slow(GROUP_SIZES["empty"], 64, 128, BF16, 1),
        slow(GROUP_SIZES["skewed"], 768, 2048, BF16, 1),  # The gradient of an expert's matrix.
    ],
)
def test_grouped_matmul(sizes, rank, wide, dtype, cores):
    with interpreted(cores=cores):
        check_grouped_matmul(TPU, sizes, rank=rank, wide=wide, dtype=dtype)


@pytest.mark.parametrize("rank", [200, slow(256)])
def test_a_gradient_in_tiles_of_its_rank(monkeypatch, rank):
    monkeypatch.setattr(grouped, "_MOST_RANK", 128)
    with interpreted():
        check_grouped_matmul(TPU, [20, 0, 3], rank=rank, wide=256, dtype=F32)


@pytest.mark.parametrize(
    ("width", "hidden"), [(14336, 4096), (1536, 5120), (768, 2048)], ids=["mixtral", "glm", "qwen3"]
)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_an_experts_gradient_fits_in_vmem_and_needs_no_padding(width, hidden, dtype):
    shapes = jax.ShapeDtypeStruct((4, 512, width), dtype), jax.ShapeDtypeStruct((4, 512, hidden), dtype)
    traced = jax.make_jaxpr(lambda *rows: grouped.outer(*rows, jnp.arange(4), 8))(*shapes)
    (call,) = (step for step in traced.eqns if step.primitive.name == "pallas_call")
    _, low, rows, _, gradient = (ref.aval for ref in call.params["jaxpr"].invars)
    buffers = 3  # Two of each, and the compiler's own copy.
    assert sum(buffers * ref.size * ref.dtype.itemsize for ref in (low, rows, gradient)) <= VMEM_BUDGET
    assert call.outvars[0].aval.shape == (8, width, hidden)


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "head_size", "dtype", "window", "cores"),
    [
        ([1, 570, 40], 4, 2, 64, F32, None, 1),
        slow([100, 20], 2, 1, 512, BF16, None, 1),
        slow([1100], 1, 1, 256, BF16, 300, 2),
    ],
)
def test_flash_attention(lengths, heads, kv_heads, head_size, dtype, window, cores):
    with interpreted(cores=cores):
        check_flash_attention(
            TPU, lengths, heads=heads, kv_heads=kv_heads, head_size=head_size, dtype=dtype, window=window
        )


@pytest.mark.slow
def test_flash_attention_skips_tiles_outside_segments_and_windows(monkeypatch):
    monkeypatch.setattr(flash, "_TILES", (128,))
    with interpreted(cores=2):
        check_flash_attention(TPU, [128, 330, 30], heads=3, kv_heads=1, head_size=128, dtype=BF16, window=140)
    x = jnp.zeros((512, 1, 128))
    plan = flash._plan(x, x, jnp.maximum(jnp.arange(512) - 128, jnp.where(jnp.arange(512) < 128, 0, 128)))
    assert [part.tolist() for part in plan.key_tiles()] == [[0, 1, 1, 2], [0, 1, 2, 3]]
    assert [part.tolist() for part in plan.row_tiles()] == [[0, 1, 2, 3], [0, 2, 3, 3]]
