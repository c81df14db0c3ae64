"""On eight CPU devices, float32 logits and LoRA gradients are those of one device."""

import jax
import numpy as np
import pytest

from support import blocks, drafters, drafting, meshes
from support.adapters import write_tiny_adapter
from support.gguf_files import mixed_model, write
from support.tiny import resized_model, write_checkpoint, write_tiny_model
from support.training import assert_gradients_close

slow = pytest.mark.slow
MIX, SHARDED = "data=2,expert=2,tensor=2", "fsdp=2,expert=2,tensor=2"
OTHERS = "data=8", "fsdp=8", "expert=8", "tensor=8", SHARDED
ON_DISK = {"resident_experts": 0.25, "host_memory": 1}


@pytest.fixture(scope="module")
def granites(tmp_path_factory):
    """By whether every token picks the same experts."""
    return {same: meshes.write_wide_granite(tmp_path_factory.mktemp("granite"), same) for same in (False, True)}


@pytest.mark.parametrize("mesh", [MIX, *(pytest.param(mesh, marks=slow) for mesh in OTHERS)])
def test_logits_match_one_device_and_paging_changes_no_bit(on_eight, granites, mesh):
    for folder in granites.values():
        resident, _ = on_eight(meshes.logits, folder, mesh)
        paged, misses = on_eight(meshes.logits, folder, mesh, resident_experts=0.25)
        np.testing.assert_allclose(resident, on_eight(meshes.logits, folder)[0], atol=1e-4, rtol=0)
        np.testing.assert_array_equal(paged, resident)
        assert misses > 0


@slow
@pytest.mark.parametrize(("mesh", "resident"), [(MIX, None), *((mesh, 0.25) for mesh in (MIX, *OTHERS))])
def test_gradients_match_one_device(on_eight, granites, mesh, resident):
    for same, folder in granites.items():
        found = on_eight(meshes.gradients, folder, mesh, same, resident_experts=resident)
        assert_gradients_close(found, on_eight(meshes.gradients, folder, None, same))


@slow
@pytest.mark.parametrize("mesh", [MIX, "expert=8"])  # From a store, and from the checkpoint.
def test_experts_on_disk_change_no_bit_and_no_count(on_eight, granites, mesh):
    folder = granites[False]
    logits, misses = on_eight(meshes.logits, folder, mesh, **ON_DISK)
    np.testing.assert_array_equal(logits, on_eight(meshes.logits, folder, mesh)[0])
    assert misses == on_eight(meshes.logits, folder, mesh, resident_experts=0.25)[1]


@slow
def test_experts_on_disk_change_no_bit_of_the_gradients(on_eight, granites):
    found = on_eight(meshes.gradients, granites[False], MIX, False, **ON_DISK)
    expected = on_eight(meshes.gradients, granites[False], MIX, False, resident_experts=0.25)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def placed_and_paged(folder, trace):
    layers, experts, _ = meshes.open_model(str(folder)).architecture.routing_sizes
    pairs = np.array([[[layer % 3, 5 - layer % 2]] * 8 + [[(layer + 1) % 3, 3]] * 8 for layer in range(layers)])
    return {"resident_experts": 0.5, "expert_placement": meshes.write_trace(trace, pairs, experts)}


@slow
@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("gemma4", SHARDED),  # One global KV head, and 6 experts on 4 devices.
        ("gpt_oss", SHARDED),
        ("deepseek", SHARDED),  # With GLM's shared expert, and its bias in float32.
        ("qwen4_moe", SHARDED),  # It has all that Qwen3.5 has.
        ("qwen3_mixed", "expert=2,tensor=4"),  # Biases, dense layers, and a device whose width is all padding.
    ],
)
def test_other_families_serve_with_adapters_and_placed_experts(on_eight, tmp_path, name, mesh):
    folder = write_tiny_model(tmp_path / "model", name)
    adapters = tuple(write_tiny_adapter(tmp_path / str(seed), name, seed) for seed in range(2))
    found, _ = on_eight(meshes.logits, folder, mesh, adapters, **placed_and_paged(folder, tmp_path / "trace"))
    np.testing.assert_allclose(found, on_eight(meshes.logits, folder, None, adapters)[0], atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize(("method", "mesh"), [("_ByRow", MIX), ("_Joined", SHARDED)])
def test_a_gpus_methods_for_adapters_hold_on_a_mesh(on_eight, tmp_path, method, mesh):
    folder = write_tiny_model(tmp_path / "model", "deepseek")
    adapters = tuple(write_tiny_adapter(tmp_path / str(seed), "deepseek", seed) for seed in range(2))
    expected, _ = on_eight(meshes.logits, folder, None, adapters)
    np.testing.assert_allclose(on_eight(meshes.logits_by, method, folder, mesh, adapters), expected, atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize(("name", "adapted"), [("granite", False), ("gpt_oss", True)])
def test_a_gpus_kernel_routes_the_rows_that_arrive(on_eight, tmp_path, name, adapted):
    folder = write_tiny_model(tmp_path / "model", name)
    adapters = (write_tiny_adapter(tmp_path / "adapter", name),) * adapted
    found = on_eight(meshes.logits_routed_in_kernel, folder, "expert=4,tensor=2", adapters)
    np.testing.assert_allclose(found, on_eight(meshes.logits, folder, None, adapters)[0], atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("name", ["gemma4", "deepseek", "qwen4_moe"])  # The other two train by blocks, below.
def test_other_families_train_with_placed_experts(on_eight, tmp_path, name):
    folder = write_tiny_model(tmp_path / "model", name)
    found = on_eight(meshes.gradients, folder, SHARDED, **placed_and_paged(folder, tmp_path / "trace"))
    assert_gradients_close(found, on_eight(meshes.gradients, folder))


@slow
@pytest.mark.parametrize(("name", "mesh"), [("gpt_oss", SHARDED), ("qwen3_mixed", "data=2,tensor=4")])
def test_blocks_train_as_in_pytorch_with_placed_and_paged_experts(on_eight, tmp_path, name, mesh):
    options = placed_and_paged(write_tiny_model(tmp_path, name), tmp_path / "trace")
    options = options if "expert" in mesh else {"resident_experts": 0.5}
    on_eight(blocks.assert_matches_pytorch, tmp_path, name, mesh=mesh, **options)


@slow
def test_a_drafting_layer_predicts_what_transformers_does(on_eight, tmp_path):
    folder = write_checkpoint(tmp_path, *drafters.with_drafter("deepseek"))
    found = on_eight(drafting.overheard, folder, mesh=SHARDED, **placed_and_paged(folder, tmp_path / "trace"))
    drafting.assert_as_transformers("deepseek", *found)


@slow
def test_quantised_experts_are_the_same_on_a_mesh(on_eight, tmp_path):
    folder, options = write_tiny_model(tmp_path, "kernel_sized"), {"expert_dtype": "int4"}
    resident, _ = on_eight(meshes.logits, folder, MIX, **options)
    paged, misses = on_eight(meshes.logits, folder, MIX, resident_experts=0.13, **options)
    np.testing.assert_allclose(resident, on_eight(meshes.logits, folder, **options)[0], atol=1e-4, rtol=0)
    np.testing.assert_array_equal(paged, resident)
    assert misses > 0


@slow
def test_coded_weights_give_one_devices_gradients_with_padding_and_a_repeated_kv_head(on_eight, tmp_path):
    table, keys, gate = (meshes.VOCABULARY, 128), (64, 128), (96, 128)
    sizes = {"embed_tokens": table, "lm_head": table, "k_proj": keys, "v_proj": keys, "w1": gate, "w3": gate}
    config = {"vocab_size": meshes.VOCABULARY, "num_key_value_heads": 1, "intermediate_size": 96}
    folder = write_checkpoint(tmp_path, *resized_model("kernel_sized", sizes | {"w2": gate[::-1]}, **config))
    both = (on_eight(meshes.attention_gradients, folder, mesh, weight_dtype="int4") for mesh in (SHARDED, None))
    assert_gradients_close(*both)


@slow
def test_a_mixed_gguf_gives_the_logits_of_its_plain_twin_on_one_device(on_eight, tmp_path):
    ours, twin = mixed_model(tmp_path)
    found, _ = on_eight(meshes.logits, write(tmp_path / "mixed.gguf", *ours), OTHERS[-1])
    expected, _ = on_eight(meshes.logits, write_checkpoint(tmp_path / "twin", *twin))
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
