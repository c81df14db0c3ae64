"""Quantised safetensors have the values that their own libraries give them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.cli.main import main
from pagedmoe.common.errors import UserError
from pagedmoe.models.readers.schemes.common import across_outputs, nibbles
from pagedmoe.models.weights.source import open_model
from support.adapters import write_tiny_adapter
from support.checkpoints import all_weights, refusal
from support.hub import stand_in_hub
from support.schemes import SCHEMES, quantised_model
from support.stepping import Stepper, load
from support.tiny import PROMPT, write_checkpoint

EXPERT = "model.layers.1.mlp.experts.2.down_proj"


def settings(case, **changes):
    return SCHEMES[case]["config"] | changes


def group(case, **changes):
    """Of compressed-tensors."""
    own = SCHEMES[case]["config"]["config_groups"]["group_0"] | {"format": SCHEMES[case]["config"]["format"]}
    return own | {"targets": changes.pop("targets", ["Linear"]), "weights": own["weights"] | changes}


def written(folder, family, choose, config):
    config, tensors, twin = quantised_model(family, choose if callable(choose) else lambda _: choose, config)
    plain = config | {"quantization_config": None}
    return write_checkpoint(folder / "model", config, tensors, shards=2), write_checkpoint(folder / "twin", plain, twin)


def assert_same(model, twin, rtol=0.0):
    """The config alone must have told how every matrix is stored."""
    source, ours, theirs = open_model(str(model)), all_weights(model), all_weights(twin)
    assert source.architecture.encodings and source.open_checkpoint().architecture == source.architecture
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_allclose(ours[key], values, rtol=rtol, atol=0, err_msg=str(key))


@given(st.sampled_from([4, 8]).flatmap(lambda n: st.permutations(range(n))), st.integers(0, 23), st.integers(1, 24))
def test_words_are_unpacked_as_a_loop_does(places, first, count):
    words, bits = np.random.default_rng(first).integers(2**32, size=(12, 3), dtype=np.uint32), 32 // len(places)
    expected = [[word >> bits * place & 2**bits - 1 for word in row] for row in words.tolist() for place in places]
    assert across_outputs(words, slice(first, first + count), places).tolist() == expected[first : first + count]
    assert nibbles(words).tolist() == [[word >> 4 * n & 15 for word in row for n in range(8)] for row in words.tolist()]


@pytest.mark.parametrize("case", SCHEMES)
def test_a_scheme_has_its_librarys_values(case, tmp_path):
    """One library divides by NVFP4's second scale, where we multiply by its inverse: one more rounding."""
    family = "gemma4" if case == "mxfp4" else "qwen3"
    assert_same(*written(tmp_path, family, case, settings(case)), rtol=2**-22 if case == "ct_nvfp4" else 0)


@pytest.mark.parametrize(
    ("family", "case"),
    [
        ("granite", "fp8_tensor"),
        ("granite", "ct_int4_asymmetric"),
        ("granite", "mxfp4"),
        ("mixtral", "awq"),
        ("glm", "fp8_block"),
        ("llama", "awq"),
        ("gemma4", "fp8_block"),
        ("gemma4", "modelopt_nvfp4"),
    ],
)
def test_every_family_is_read_with_its_experts_fused_or_apart(family, case, tmp_path):
    assert_same(*written(tmp_path, family, case, settings(case)))


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("fp8_block", {"modules_to_not_convert": ["model.layers.0.self_attn", "model.layers.1.mlp.gate", "o_proj"]}),
        ("awq", {"modules_to_not_convert": ["layers.0.self_attn", "o_proj"]}),
        ("gptq", {"dynamic": {r"-:.*\.0\.self_attn": {}, "-:.*o_proj": {}}}),
        ("modelopt_fp8", {"ignore": ["lm_head", "model.layers.0.self_attn", "*.o_proj*"]}),
        ("ct_int4", {"ignore": ["lm_head", r"re:(?i).*\.0\.SELF_attn", "model.layers.1.self_attn.o_proj"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_library_has_its_way_to_leave_modules_out(case, change, tmp_path):
    def choose(name):
        return None if ".0.self_attn" in name or "o_proj" in name else case

    assert_same(*written(tmp_path, "qwen3", choose, settings(case, **change)))


def mixed(tmp_path, attention, experts, config):
    return written(tmp_path, "qwen3", lambda name: experts if "experts" in name else attention, config)


def test_schemes_are_mixed_as_the_config_says(tmp_path):
    groups = {"a": group("ct_int8"), "b": group("ct_mxfp4", targets=["re:.*experts"])}
    config = settings("ct_int8", format="mixed-precision", config_groups=groups)
    assert_same(*mixed(tmp_path / "ct", "ct_int8", "ct_mxfp4", config))
    config = settings("gptq", dynamic={"+:.*experts": {"sym": False}})
    assert_same(*mixed(tmp_path / "gptq", "gptq", "gptq_asymmetric", config))


def test_modelopts_own_file_is_read_from_the_hub_and_the_model_runs(tmp_path, monkeypatch):
    model, twin = mixed(tmp_path, "modelopt_fp8", "modelopt_nvfp4", None)
    layers = {f"model.layers.{n}.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16} for n in range(2)}
    layers |= {f"model.layers.{n}.self_attn.{x}_proj": {"quant_algo": "FP8"} for n in range(2) for x in "qkvo"}
    described = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("owner/tiny", model)
        assert {encoding.name for _, encoding in open_model("owner/tiny").architecture.encodings} == {"FP8", "NVFP4"}
        assert not any(path.endswith(".safetensors") for path in hub.requests)
        assert_same("owner/tiny", twin)
    ours, theirs = (Stepper(load(folder)).feed(PROMPT[:16]) for folder in (model, twin))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


def test_the_files_correct_the_config(tmp_path, capsys):
    groups = {"a": group("ct_int8"), "b": group("ct_int4", targets=["Qwen3MoeMLP"])}
    model, twin = mixed(tmp_path, None, "ct_int4", settings("ct_int8", config_groups=groups))
    source = open_model(str(model))
    expected, found = source.architecture.encodings, load(model).architecture.encodings
    assert ({e.name for _, e in expected}, len(expected)) == ({"W8A16"}, 14)
    assert ({e.name for _, e in found}, len(found)) == ({"W4A16"}, 6)
    np.testing.assert_equal(all_weights(model), all_weights(twin))
    flags = f"--checkpoint={write_tiny_adapter(tmp_path / 'adapter', 'qwen3')}", f"--output_dir={tmp_path / 'out'}"
    assert main(["export", "--merge", f"--model={model}", *flags]) == 1
    assert "it is quantised" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        (settings("fp8_block", fmt="e5m2"), "e5m2"),
        (settings("fp8_block", weight_block_size=[128]), "weight_block_size=[128]"),
        (settings("fp8_block", modules_to_not_convert=["("]), "malformed"),
        (settings("fp8_block", modules_to_not_convert=[1]), "modules' names"),
        (settings("modelopt_nvfp4", quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        (settings("modelopt_nvfp4", group_size=32), "groups of 32"),
        ({"quant_method": "modelopt", "config_groups": {"a": {}}}, "no quant_algo"),
        (settings("gptq", bits=3), "3-bit GPTQ"),
        (settings("gptq", dynamic={".*": {"bits": 8}}), "8-bit GPTQ"),
        (settings("gptq", desc_act=True), "act-order"),
        (settings("gptq", checkpoint_format="marlin"), "marlin"),
        (settings("gptq", group_size=24), "groups of 24"),
        (settings("awq", version="GEMV"), "gemv"),
        (settings("ct_int4", config_groups={"a": group("ct_int4", num_bits=2)}), "2-bit int"),
        (settings("ct_int4", config_groups={"a": group("ct_int4", actorder="group")}), "act-order"),
        (settings("ct_int8", format="int-quantized"), "int-quantized"),
        (settings("ct_int4", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (settings("ct_int4", transform_config={"config_groups": {}}), "transform_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_scheme_is_refused_from_the_config(config, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(quantised_model("qwen3", lambda _: None, config)[0]))
    with pytest.raises(UserError, match=r"config\.json") as caught:
        open_model(str(tmp_path))
    assert words in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("case", "part", "change", "words"),
    [
        (
            "fp8_block",
            "weight_scale_inv",
            lambda x: None,
            f"lacks the tensor {EXPERT}.weight_scale or {EXPERT}.weight_scale_inv",
        ),
        ("fp8_block", "weight_scale_inv", lambda x: x[1:], "has shape [3, 1]"),
        ("fp8_block", "weight", lambda x: x.view("float8_e5m2"), "F8_E5M2"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda x: np.ones(32, np.float32), "no use for"),
        ("gptq", "g_idx", lambda x: x[::-1], "act-order"),
        ("gptq", "bias", lambda x: x + 1, "no use for"),
        ("gptq", "qzeros", lambda x: x + 1, "sym=true"),
        ("awq", "scales", lambda x: x.astype(np.float32), "stored alike"),
        ("ct_int4", "weight_zero_point", lambda x: np.ones((8, 2), np.int32), "no use for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_inconsistent_tensor_is_named(case, part, change, words, tmp_path):
    config, tensors, _ = quantised_model("qwen3", lambda _: case, settings(case))
    tensors[f"{EXPERT}.{part}"] = change(tensors.get(f"{EXPERT}.{part}"))
    folder = write_checkpoint(tmp_path, config, {name: x for name, x in tensors.items() if x is not None})
    with pytest.raises(UserError) as caught:
        all_weights(folder)
    assert words in str(caught.value).replace(str(tmp_path), "") and EXPERT in str(caught.value)


def test_scales_of_the_kv_cache_are_passed_over_but_a_lost_config_is_not(tmp_path):
    config, tensors, twin = quantised_model("qwen3", lambda _: "ct_fp8_tensor", settings("ct_fp8_tensor"))
    extra = {f"model.layers.0.self_attn.{name}": np.ones(1, np.float32) for name in ("k_scale", "v_proj.v_scale")}
    model, plain = write_checkpoint(tmp_path / "a", config, tensors | extra), config | {"quantization_config": {}}
    assert_same(model, write_checkpoint(tmp_path / "b", plain, twin))
    assert "no quantization_config" in refusal(write_checkpoint(tmp_path / "c", plain, tensors))
