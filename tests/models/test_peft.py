"""Reading PEFT's adapters. `tests/train/test_export.py` compares their effect with PEFT's own."""

import json

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.models.lora.adapter import EXPERTS_DOWN, EXPERTS_GATE_UP, layer_targets
from pagedmoe.models.lora.files import adapter_base_model, read_adapter
from pagedmoe.models.weights.source import open_model
from support.adapters import tiny_adapter, write_peft, write_tiny_adapter
from support.tiny import tiny_model

LAYER = "base_model.model.model.layers.0."


def describe(folder, model):
    """Adapters are read without the model's weights."""
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(tiny_model(model)[0]))
    return open_model(str(folder / "model"))


def read(folder, model, config, tensors):
    return read_adapter(str(write_peft(folder / "adapter", config, tensors)), describe(folder, model))


def deltas(adapter):
    """[..., outputs, inputs], as weights are stored."""
    return {key: scale * b.swapaxes(-1, -2) @ a for key, (a, b, scale) in adapter.factors.items()}


@pytest.mark.parametrize("model", ["mixtral", "qwen3", "qwen3_mixed", "granite", "gemma4", "gemma4_dense"])
def test_every_target_is_found_with_its_rank_and_scale(tmp_path, model):
    adapter = read(tmp_path, model, *tiny_adapter(model))
    architecture = describe(tmp_path, model).architecture
    expected = {
        (layer, name): (3, 5 / 3) if target.experts is None else (2, 5 / 2)
        for layer in range(len(architecture.layers))
        for name, target in layer_targets(architecture, layer).items()
    }
    assert {key: (a.shape[-2], scale) for key, (a, _, scale) in adapter.factors.items()} == expected


def test_one_experts_rows_of_a_and_columns_of_b_change_only_that_expert(tmp_path):
    config, tensors = tiny_adapter("mixtral")
    a, b = (tensors[f"{LAYER}mlp.experts.lora_{letter}.weight"] for letter in "AB")
    own = a[2:4].copy(), b[:, 1::4].copy()  # Expert 1 of 4, at rank 2.
    b[:], b[:, 1::4] = 0, own[1]
    delta = deltas(read(tmp_path, "mixtral", config, tensors))[0, EXPERTS_DOWN]
    np.testing.assert_allclose(delta[1], 2.5 * own[1] @ own[0], atol=1e-7)
    assert not delta[[0, 2, 3]].any()


@pytest.mark.parametrize(
    ("version", "transposed"),
    [("0.18.1", True), ("0.19.0", True), ("0.19.1", False), ("0.22.1.dev0@abc", False), (None, None)],
)
def test_the_release_decides_the_orientation_of_a_square_matrix(tmp_path, version, transposed):
    """Gate and up are 128 by 128 here, as they are 1,024 by 1,024 in Granite."""
    random, module = np.random.RandomState(0), f"{LAYER}mlp.experts"
    a, b = random.randn(4, 128).astype(np.float32), random.randn(128, 4).astype(np.float32)
    config = {"r": 1, "lora_alpha": 1, "peft_version": version, "target_parameters": ["0.mlp.experts.gate_up_proj"]}
    tensors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    if transposed is None:
        with pytest.raises(UserError, match=r"orientation .* set peft_version"):
            read(tmp_path, "kernel_sized", config, tensors)
    else:
        expected = np.einsum("oe,ei->eio" if transposed else "oe,ei->eoi", b, a)
        np.testing.assert_allclose(
            deltas(read(tmp_path, "kernel_sized", config, tensors))[0, EXPERTS_GATE_UP], expected
        )


def test_the_shape_of_down_outweighs_a_wrong_release(tmp_path):
    config, tensors = tiny_adapter("kernel_sized")
    right, wrong = (read(tmp_path, "kernel_sized", config | own, tensors) for own in ({}, {"peft_version": "0.18.0"}))
    np.testing.assert_equal(deltas(wrong), deltas(right))


@pytest.mark.parametrize(
    "change",
    [
        lambda key, values: (key, values.astype(ml_dtypes.bfloat16)),
        lambda key, values: (key.replace(".language_model", ""), values),
        lambda key, values: (key.replace(".weight", ".default.weight"), values.astype(np.float16)),
    ],
)
def test_other_types_and_spellings_are_the_same_adapter(tmp_path, change):
    config, tensors = tiny_adapter("gemma4")
    changed = dict(change(key, values) for key, values in tensors.items())
    np.testing.assert_equal(*(deltas(read(tmp_path, "gemma4", config, held)) for held in (tensors, changed)))


def test_a_vision_towers_factors_are_dropped_only_if_untrained(tmp_path):
    config, tensors = tiny_adapter("gemma4")
    count = len(read(tmp_path, "gemma4", config, tensors).factors)
    module = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.linear"
    tensors |= {f"{module}.lora_A.weight": np.ones((3, 8)), f"{module}.lora_B.weight": np.zeros((8, 3))}
    assert len(read(tmp_path, "gemma4", config, tensors).factors) == count
    tensors[f"{module}.lora_B.weight"] += 1
    with pytest.raises(UserError, match=r"adapts model\.vision_tower"):
        read(tmp_path, "gemma4", config, tensors)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "trained biases"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"use_something_new": True}, "use_something_new"),
        ({"lora_B_layout": "other"}, "lora_B_layout"),
        ({"r": 4}, "rank 4, but its factors have rank 3"),
        ({"alpha_pattern": {"(": 1}}, "bad pattern"),
        ({"lora_alpha": "5"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "the alpha nan"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, settings, complaint):
    config, tensors = tiny_adapter("mixtral")
    with pytest.raises(UserError, match=complaint):
        read(tmp_path, "mixtral", config | settings, tensors)


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): values for key, values in tensors.items()}


def without(part):
    return lambda tensors: {key: values for key, values in tensors.items() if part not in key}


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("mixtral", renamed("q_proj", "qkv_proj"), "qkv_proj, which this model lacks"),
        ("mixtral", renamed("layers.1", "layers.2"), r"layers\.2.*which this model lacks"),
        ("mixtral", renamed("model.layers.0.self_attn.q_proj", "lm_head"), "adapts lm_head"),
        ("mixtral", renamed("0.self_attn.q_proj.lora_B", "0.self_attn.q_proj.lora_magnitude"), "lora_magnitude"),
        ("mixtral", without("1.self_attn.k_proj.lora_B"), "lacks a matching lora_A and lora_B"),
        ("mixtral", without(".experts."), r"experts\.gate_up_proj in its target_parameters, but no factors"),
        ("mixtral", lambda tensors: {key: values * np.nan for key, values in tensors.items()}, "not finite"),
        ("old_mixtral", renamed("experts.3", "experts.4"), r"experts\.4\.w1, which this model lacks"),
        ("old_mixtral", without("lora"), "holds no LoRA factors"),
        ("qwen3", dict, "which do not fit"),
    ],
)
def test_no_tensor_is_dropped_or_missed(tmp_path, name, change, complaint):
    config, tensors = tiny_adapter(name)
    with pytest.raises(UserError, match=complaint):
        read(tmp_path, "mixtral", config, change(tensors))


def test_paths_that_are_not_an_adapter(tmp_path):
    source, folder = describe(tmp_path, "mixtral"), write_tiny_adapter(tmp_path / "out/checkpoint-9", "mixtral")

    def refused(path, complaint):
        with pytest.raises(UserError, match=complaint):
            read_adapter(str(path), source)

    refused(tmp_path / "absent", "There is no folder")
    refused(source.folder, "is a whole model")
    refused(folder.parent, "such as .*checkpoint-9")
    tensors = folder / "adapter_model.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-9])
    refused(folder, "truncated or damaged")
    tensors.rename(folder / "adapter_model.bin")
    refused(folder, "is a pickle")


def test_a_hub_id_is_downloaded_but_a_mistyped_folder_is_not(tmp_path, monkeypatch):
    config, tensors = tiny_adapter("mixtral")
    hub = {"owner/name": write_peft(tmp_path / "runs/a", config | {"base_model_name_or_path": "its/base"}, tensors)}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, allow_patterns: str(hub[name]))
    monkeypatch.chdir(tmp_path)
    assert read_adapter("owner/name", describe(tmp_path, "mixtral")).base.name == "its/base"
    assert adapter_base_model("runs/a") == ("its/base", None, None)
    with pytest.raises(UserError, match="There is no folder 'runs/b'"):
        adapter_base_model("runs/b")
    with pytest.raises(UserError, match="could not be downloaded"):
        adapter_base_model("owner/other")
