"""A checkpoint that cannot be used is refused with its cause."""

import json

import ml_dtypes
import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.models.weights.source import open_model
from support.checkpoints import refusal
from support.tiny import tiny_model, write_checkpoint

EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        (EXPERT, None, ["lacks"]),
        ("model.layers.0.self_attn.k_proj.weight", None, ["lacks"]),
        ("model.layers.2.input_layernorm.weight", np.ones(32, np.float32), ["no use for"]),
        (EXPERT, np.ones((32, 24), np.float32), ["[32, 24]", "[24, 32]"]),
        (EXPERT, np.ones((24, 32), ml_dtypes.float8_e4m3fn), ["FP8"]),
        (EXPERT.replace("weight", "qweight"), np.ones((4, 24), np.int32), ["GPTQ"]),
    ],
    ids=["missing expert", "missing matrix", "surplus", "misshapen", "fp8", "gptq"],
)
def test_a_bad_tensor_is_named(name, value, words, tmp_path):
    config, tensors = tiny_model("mixtral")
    tensors.pop(name.replace("qweight", "weight"), None)
    tensors = {key: tensor for key, tensor in (tensors | {name: value}).items() if tensor is not None}
    message = refusal(write_checkpoint(tmp_path / "model", config, tensors))
    assert all(word in message for word in [name.removeprefix("model."), *words]), message


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1000.0}}, "dynamic"),
        ({"rope_parameters": {"rope_theta": 10.0}}, "rope_theta is both 10.0 and 1000.0"),
        ({"rope_parameters": {"rope_type": "yarn"}, "rope_scaling": {"type": "linear"}}, "both 'yarn' and 'linear'"),
        ({"rope_scaling": {"rope_type": "yarn", "type": "linear"}}, "rope_type and type"),
        ({"num_experts": 8}, "num_experts and num_local_experts"),
        ({"model_type": "dbrx"}, "dbrx"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_hidden_layers": None}, "num_hidden_layers"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(change, word, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model("mixtral")[0] | change))
    assert word in refusal(tmp_path).replace(str(tmp_path), "")


def described(folder, name, **changes):
    (folder / "config.json").write_text(json.dumps(tiny_model(name)[0] | changes))
    return open_model(str(folder)).architecture


def test_a_section_counts_in_both_its_spellings(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    saved_by_5 = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
    both = described(tmp_path, "mixtral", **saved_by_5, rope_scaling=yarn)
    assert both == described(tmp_path, "mixtral", rope_scaling=yarn) != described(tmp_path, "mixtral", **saved_by_5)
    assert both.max_positions == 8192


def test_gemmas_sections_count_in_both_their_spellings_or_are_refused(tmp_path):
    parameters, linear = tiny_model("gemma4_dense")[0]["rope_parameters"], {"rope_type": "linear", "factor": 2.0}
    scaled = parameters | {"sliding_attention": parameters["sliding_attention"] | linear}
    both = described(tmp_path, "gemma4_dense", rope_scaling={"sliding_attention": linear})
    assert both == described(tmp_path, "gemma4_dense", rope_parameters=scaled) != described(tmp_path, "gemma4_dense")
    assert described(tmp_path, "gemma4_dense", global_head_dim=16) == described(tmp_path, "gemma4_dense")
    with pytest.raises(UserError, match="head_dim is both 16 and 32"):
        described(tmp_path, "gemma4_dense", global_head_dim=32)
    with pytest.raises(UserError, match="which layers"):
        described(tmp_path, "gemma4_dense", rope_scaling=linear)


@pytest.mark.parametrize("kept_bytes", [None, 0, 100, -1], ids=["deleted", "empty", "half a header", "a byte short"])
def test_a_damaged_shard_is_named(kept_bytes, tmp_path):
    shard = write_checkpoint(tmp_path, *tiny_model("mixtral"), shards=2) / "model-1-of-2.safetensors"
    if kept_bytes is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:kept_bytes])
    assert shard.name in refusal(tmp_path)


def test_other_formats_are_named(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    (tmp_path / "config.json").write_text(json.dumps(tiny_model("mixtral")[0]))
    assert "PyTorch pickle" in refusal(tmp_path)
