"""The steps of `--tune=blocks` against PyTorch's, and against themselves wherever a setting must not matter."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.test_util import count_jit_and_pmap_lowerings

from pagedmoe.kernels.backend import Backend
from pagedmoe.train.blocks import passes
from pagedmoe.train.blocks.rounding import rounded_bits
from support import gpu, tpu
from support.blocks import Tuning
from support.tpu import slow
from support.training import packed


@pytest.mark.parametrize("name", ["granite", *map(slow, ["gemma4", "deepseek", "qwen4"])])
def test_gradients_and_steps_through_every_block_match_pytorch(tmp_path, name):
    Tuning(tmp_path, name).assert_matches_pytorch()


@pytest.mark.slow
def test_the_recurrences_gradients_match_pytorch(tmp_path):
    """After six steps, weights that differ by 5e-6 give its first layer gradients whose norms differ by 2e-4."""
    Tuning(tmp_path, "qwen3_5").assert_gradients_match_pytorch()


@pytest.mark.slow
def test_passes_and_chunks_of_paged_experts_add_up_to_the_same_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "CHUNK_TOKENS", 20)
    Tuning(tmp_path, "qwen3", {"micro_batch_size": 1}, resident_experts=0.25).assert_matches_pytorch()


@pytest.mark.slow
def test_paging_changes_no_bit_and_moving_on_compiles_nothing(tmp_path, optimised):
    def run(folder, **options):
        tuning = Tuning(tmp_path / folder, "kernel_sized", dtype="bfloat16", **options)
        assert tuning.tuner.model.plan.paged == bool(options)
        tuning.tuner.gradients(tuning.blocks[0], packed(), None)  # Counting a batch's targets compiles, once.
        with count_jit_and_pmap_lowerings() as lowerings:
            results = tuning.train()
        assert lowerings() == 0
        return results  # The files' names have their checksums.

    resident = run("all")
    for share in (0.3, 0.75):
        np.testing.assert_equal(run(str(share), resident_experts=share), resident)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "running"),
    [(None, contextlib.nullcontext), (tpu.TPU, tpu.interpreted), (gpu.GPU, gpu.interpreted)],
    ids=["cpu", "tpu", "gpu"],
)
def test_each_platforms_bfloat16_kernels_give_the_gradients_of_xla(tmp_path, backend, running):
    """Of the last layer, with half of the experts on the host, and the accelerators' kernels in their interpreters."""

    def gradients(folder, backend):
        options = {"dtype": "bfloat16", "backend": backend, "resident_experts": 0.5}
        tuning = Tuning(tmp_path / folder, "kernel_sized", steps=1, **options)
        (grads,) = tuning.tuner.gradients(tuning.blocks[0], packed(), None)[0].values()
        return jax.device_get(grads.values)

    expected = gradients("xla", Backend("xla", "cpu"))
    with running():
        found = gradients("ours", backend)
    for path, values in expected.items():
        assert np.linalg.norm(found[path] - values) < 0.03 * np.linalg.norm(values), path


@pytest.mark.parametrize("seed", range(4))
def test_rounding_takes_a_neighbour_and_is_right_on_average(seed):
    random = np.random.default_rng(seed)
    exact = (random.standard_normal(64) * 10.0 ** random.integers(-6, 3, 64)).astype(jnp.bfloat16).astype(np.float32)
    bits, shares = exact.view(np.uint32), random.integers(2**16, size=64, dtype=np.uint32) * (np.arange(64) > 3)
    rounded = jax.jit(rounded_bits)
    values = np.tile((bits + shares).view(np.float32), (4096, 1))
    ours, other = (np.asarray(rounded(values, np.uint32(each))) - (bits >> 16) for each in (seed, seed + 1))
    assert set(np.unique(ours)) == {0, 1} and not ours[:, :4].any()
    np.testing.assert_allclose(ours.mean(0), shares / 2**16, atol=5 * 0.5 / 64)  # Five standard errors.
    assert abs(np.corrcoef(*((x - shares / 2**16).ravel() for x in (ours, other)))[0, 1]) < 0.01
