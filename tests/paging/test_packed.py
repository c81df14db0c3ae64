"""Packing as a storage format of a whole model."""

import jax
import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.kernels.backend import Backend
from pagedmoe.models.loading import reading
from pagedmoe.models.weights import disk_experts
from support.stepping import Stepper, load
from support.tiny import PROMPT, seeded_tensor, tiny_model, write_checkpoint
from support.training import Training

WIDTH, HIDDEN = 256, 512
EXPERT_BYTES = 3 * WIDTH * HIDDEN * 2


def write_model(folder, wild_experts=()):
    """Two layers of four experts. The exponents of a wild one are spread too widely to pack."""
    config, tensors = tiny_model("kernel_sized")
    rng, sizes = np.random.default_rng(0), {128: HIDDEN, 64: WIDTH}
    for name, tensor in tensors.items():
        shape = [sizes.get(size, size) for size in tensor.shape]
        if ".k_proj" in name or ".v_proj" in name:
            shape[0] = 128
        tensors[name] = seeded_tensor(name, shape)
        if ".experts." in name:
            wild = any(f"layers.{layer}." in name and f"experts.{expert}." in name for layer, expert in wild_experts)
            tensors[name] = (rng.normal(size=shape) / 16 * 2.0 ** -rng.integers(1 + 40 * wild, size=shape)).astype(
                np.float32
            )
    return write_checkpoint(folder, config | {"hidden_size": HIDDEN, "intermediate_size": WIDTH}, tensors)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), wild_experts=[(1, 2)])


@pytest.mark.parametrize(
    "backend", [None, pytest.param(Backend("xla", "cpu"), marks=pytest.mark.slow)], ids=["best", "xla"]
)
def test_logits_are_identical_with_an_expert_that_does_not_pack(folder, backend):
    def logits(**options):
        model = load(folder, backend, "bfloat16", **options)
        return model.plan, Stepper(model).feed(PROMPT[:16])

    _, expected = logits(pack_experts=False)
    plan, actual = logits(pack_experts=True, resident_experts=0.5)
    assert (plan.paged, plan.demand.raw_experts) == (True, 1)
    assert plan.slot_bytes + plan.demand.raw_bytes <= 4 * EXPERT_BYTES
    np.testing.assert_array_equal(actual, expected)
    plan, actual = logits(pack_experts=True)
    assert not plan.paged
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_a_training_step_is_identical(folder):
    def gradients(**options):
        return Training(load(folder, dtype="bfloat16", **options), ["experts"]).gradients()

    jax.tree.map(np.testing.assert_array_equal, gradients(pack_experts=True, resident_experts=0.5), gradients())


def test_by_default_it_is_used_only_where_it_helps(tmp_path):
    def plan(**options):
        return load(write_model(tmp_path), Backend("xla", "cpu"), "bfloat16", **options).plan

    assert not plan().demand.unpacked_bytes
    assert not plan(resident_experts=0.5).demand.unpacked_bytes
    assert plan(resident_experts=0.5, host_memory=7 * EXPERT_BYTES).host_bytes <= 7 * EXPERT_BYTES
    assert plan(resident_experts=0.5, pack_experts=True).slots == 5
    assert plan(resident_experts=0.5, host_memory=7 * EXPERT_BYTES, pack_experts=False).on_disk


ON_DISK = {"dtype": "bfloat16", "pack_experts": True, "resident_experts": 0.5, "host_memory": 1}


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_experts, "cache_folder", lambda: tmp_path / "cache")
    return lambda: sorted(tmp_path.glob("cache/stores/*/rows"))


def test_a_store_is_written_once_and_gives_the_same_logits(folder, stores):
    load(folder, **ON_DISK)
    (rows,) = stores()
    written, model = rows.stat().st_ctime_ns, load(folder, **ON_DISK)
    assert (model.plan.on_disk, model.plan.demand.raw_experts, rows.stat().st_ctime_ns) == (True, 1, written)
    expected = Stepper(load(folder, dtype="bfloat16", pack_experts=False)).feed(PROMPT[:16])
    np.testing.assert_array_equal(Stepper(model).feed(PROMPT[:16]), expected)


@pytest.mark.parametrize("damage", ["cut short", "overwritten", "of older weights"])
def test_a_store_that_cannot_be_trusted_is_written_again(tmp_path, stores, damage):
    folder = write_model(tmp_path / "model")
    load(folder, **ON_DISK)
    (rows,) = stores()
    sound = rows.read_bytes()
    if damage == "of older weights":
        write_model(folder, wild_experts=[(0, 0)])
    else:
        rows.write_bytes(bytes(len(sound)))
    if damage == "cut short":
        rows.with_name("manifest.json").unlink()
    load(folder, **ON_DISK)
    assert (rows.read_bytes() == sound) == (damage != "of older weights") and any(rows.read_bytes())


@pytest.mark.parametrize(("lost", "cause"), [("cache/stores/*", "store .* removed"), ("model/*", "shard .* missing")])
def test_what_is_removed_while_a_store_is_written_is_named(tmp_path, stores, monkeypatch, lost, cause):
    folder, make_room = write_model(tmp_path / "model"), disk_experts.cache.make_room

    def remove_first(size, keep):
        make_room(size, keep)
        for path in list(tmp_path.glob(lost)):
            path.rename(tmp_path / path.name)

    monkeypatch.setattr(disk_experts.cache, "make_room", remove_first)
    with pytest.raises(UserError, match=cause):
        load(folder, **ON_DISK)
    assert not stores()


@pytest.mark.parametrize("options", [ON_DISK, {}])
def test_a_checkpoint_that_is_replaced_while_it_is_loaded_is_refused(tmp_path, stores, monkeypatch, options):
    folder, store = write_model(tmp_path / "model"), reading._Reader.store

    def replace_first(*arguments):
        write_model(folder, wild_experts=[(0, 0)])
        return store(*arguments)

    monkeypatch.setattr(reading._Reader, "store", replace_first)
    with pytest.raises(UserError, match=r"model\.safetensors of .* changed"):
        load(folder, **options)


def test_a_store_is_refused_before_it_would_fill_the_disk(folder, stores, monkeypatch):
    monkeypatch.setattr(disk_experts.cache, "SPARE_DISK", 2**60)
    with pytest.raises(UserError, match="need a store of"):
        load(folder, **ON_DISK)
    assert not stores()


def test_a_model_that_mostly_does_not_pack_is_loaded_as_it_is(tmp_path):
    folder = write_model(tmp_path, wild_experts=[(layer, expert) for layer in range(2) for expert in range(3)])
    plan = load(folder, dtype="bfloat16", resident_experts=0.5, pack_experts=True).plan
    assert (plan.slots, plan.demand.expert_bytes) == (4, EXPERT_BYTES)


def test_float32_is_refused_by_name(folder):
    with pytest.raises(UserError, match="float32"):
        load(folder, pack_experts=True)
