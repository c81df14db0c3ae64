"""The training step against PEFT's, and against itself wherever a setting must not matter."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax._src import callback, effects

from pagedmoe.kernels.backend import Backend
from pagedmoe.train import loss
from pagedmoe.train.experts import Pair
from pagedmoe.train.lora import step as lora_step
from support import gpu, tpu
from support import tiny_training as recorded
from support.stepping import load
from support.tiny import FIXTURES, write_tiny_model
from support.tpu import slow
from support.training import Training, assert_gradients_close, packed

EXPECTED = dict(np.load(FIXTURES / "training.npz"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def loaded(name, **options):
        return load(write_tiny_model(tmp_path_factory.mktemp(name), name), pack_experts=False, **options)

    return loaded


def peft_gradients(name, training):
    rest, gradients = EXPECTED[f"{name}.gradients"], {}
    for key, (a, b) in sorted(training.first.items()):
        d_a, d_b, rest = np.split(rest, [a.size, a.size + b.size])
        gradients[key] = Pair(d_a.reshape(a.shape), d_b.reshape(b.shape))
    assert not len(rest), "PEFT trains a matrix that we do not"
    return gradients


def assert_matches_peft(name, training):
    assert_gradients_close(training.gradients(), peft_gradients(name, training))
    training.restart()
    metrics = [training.step()[:3] for _ in range(recorded.STEPS)]
    np.testing.assert_allclose(metrics, EXPECTED[f"{name}.metrics"], rtol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "granite",
        "gemma4",
        *map(slow, ["mixtral_window_linear", "qwen3", "qwen3_mixed", "gemma4_dense", "glm", "llama"]),
        *map(slow, ["gpt_oss", "deepseek", "glm_flash", "qwen3_5", "qwen4"]),
    ],
)
def test_losses_gradients_and_adamw_steps_match_peft(tiny, name):
    assert_matches_peft(name, Training(tiny(name)))


def test_rows_with_1_and_31_targets_accumulate_to_the_same_step(tiny, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", 20)  # One row's targets then take one chunk, and the other's two.
    assert_matches_peft("granite", Training(tiny("granite", resident_experts=0.25), micro_batch_size=1))


def test_packed_examples_do_not_see_each_other(tiny):
    training = Training(tiny("granite"))
    (alone,), (first, second) = recorded.ROWS
    before = training.losses(packed())
    after = training.losses(packed([[alone], [(first[0][::-1], first[1]), second]]))
    start = len(first[0])
    assert np.count_nonzero(before[1, start:]) == second[1] and (before[1, :start] != after[1, :start]).any()
    np.testing.assert_array_equal(before[1, start:], after[1, start:])
    np.testing.assert_array_equal(before[0], after[0])


def test_padding_changes_nothing(tiny):
    training, batch = Training(tiny("granite")), packed()
    expected = training.step(batch), training.state
    training.restart()
    batch.tokens[batch.segment_ids == 0] = 257
    jax.tree.map(np.testing.assert_array_equal, (training.step(batch), training.state), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "backend", "fraction"),
    [
        ("granite", "float32", None, 0.75),
        slow("kernel_sized", "bfloat16", None, 0.5),
        slow("granite", "float32", Backend("xla", "gpu"), 0.5),  # Two buffers, as on an accelerator.
    ],
    ids=str,
)
def test_paged_steps_equal_resident_steps_bit_for_bit(tiny, name, dtype, backend, fraction, request):
    if dtype == "bfloat16":
        request.getfixturevalue("optimised")

    def run(**options):
        training = Training(tiny(name, dtype=dtype, backend=backend, **options))
        assert training.model.plan.paged == bool(options)
        return [training.step() for _ in range(3)], training.state

    jax.tree.map(np.testing.assert_array_equal, run(resident_experts=fraction), run())


@pytest.mark.slow
@pytest.mark.parametrize("targets", [["experts.gate_up_proj", "v_proj"], ["experts.down_proj", "router"]], ids=str)
def test_some_targets_get_the_gradients_they_have_among_all(tiny, targets):
    some, every = Training(tiny("granite"), targets), Training(tiny("granite"))
    every.restart({key: Pair(a, b * (key in some.first)) for key, (a, b) in every.first.items()})
    expected = every.gradients()
    assert_gradients_close(some.gradients(), {key: expected[key] for key in some.first})


@pytest.mark.slow
def test_dropout(tiny):
    def start(**changes):
        return Training(tiny("granite"), lora_dropout=0.25, router_loss=0.0, **changes)

    training = start()
    gradients = training.gradients()
    assert_gradients_close(start(micro_batch_size=1).gradients(), gradients)

    def loss_at(factors, step=0):
        training.restart(factors)
        training.state = training.state._replace(step=training.state.step + step)
        return training.step().loss

    # The backward pass drops what the forward pass did: the gradient is the slope of this step's loss.
    for name in ("attention.v_proj", "moe.experts.gate_up", "moe.experts.down"):
        for side in "ab":
            key, direction = (1, name), getattr(gradients[1, name], side)
            pair, norm = training.first[key], np.linalg.norm(direction)
            ahead, behind = (
                loss_at(training.first | {key: pair._replace(**{side: getattr(pair, side) + size * direction / norm})})
                for size in (0.02, -0.02)
            )
            assert (ahead - behind) / 0.04 == pytest.approx(norm, rel=0.01), (name, side)
    undropped = EXPECTED["granite.metrics"][0, 0]
    assert min(np.diff(sorted([loss_at(None), loss_at(None, step=1), undropped]))) > 1e-4
    training.restart()
    assert training.losses(packed()).sum() / 32 == pytest.approx(undropped, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "running"),
    [(None, contextlib.nullcontext), (tpu.TPU, tpu.interpreted), (gpu.GPU, gpu.interpreted)],
    ids=["cpu", "tpu", "gpu"],
)
def test_each_platforms_bfloat16_kernels_train_as_float32_does(tiny, backend, running, monkeypatch):
    """With half of the experts on the host, and the accelerators' kernels in their interpreters."""
    exact = Training(tiny("kernel_sized"))
    expected = np.concatenate([part.ravel() for part in jax.tree.leaves(exact.gradients())])
    for allowed in (effects.remat_allowed_effects, effects.custom_derivatives_allowed_effects):
        callbacks = {callback.IOEffect, callback.OrderedIOEffect}  # The interpreters' are safe to run twice.
        monkeypatch.setattr(allowed, "_effect_types", allowed._effect_types | callbacks)
    with running():
        training = Training(tiny("kernel_sized", dtype="bfloat16", backend=backend, resident_experts=0.5))
        actual = np.concatenate([part.ravel() for part in jax.tree.leaves(training.gradients())])
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["granite", "gemma4"])
def test_the_forward_pass_keeps_no_copy_of_the_factors(name, tiny):
    training = Training(tiny(name))
    given = training.state.factors, training.frozen, packed(), 0, training.recipe, training.model.backend
    loops = (eqn for eqn in jax.make_jaxpr(lambda: lora_step.gradients(*given))().eqns if eqn.primitive.name == "scan")
    kept = {var.aval.shape[-3:] for loop in loops if not loop.params["reverse"] for var in loop.outvars}
    of_experts = {factor.shape[1:] for factor in jax.tree.leaves(training.state.factors) if factor.ndim == 4}
    assert kept and of_experts and not kept & of_experts
