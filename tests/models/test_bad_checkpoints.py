"""A checkpoint that cannot be used is refused with its cause."""

import json

import ml_dtypes
import numpy as np
import pytest

from pagedmoe.models.source import open_model
from pagedmoe.paging.errors import UserError
from support.tiny import tiny_model, write_checkpoint

EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"


def refusal(folder):
    with pytest.raises(UserError) as caught:
        open_model(str(folder)).open_checkpoint()
    assert "\n" not in str(caught.value)
    return str(caught.value)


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
    tensors = {key: tensor for key, tensor in (tensors | {name: value}).items() if tensor is not None}
    message = refusal(write_checkpoint(tmp_path / "model", config, tensors))
    assert all(word in message for word in [name.removeprefix("model."), *words]), message


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 10.0}}, "dynamic"),
        ({"model_type": "dbrx"}, "dbrx"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_hidden_layers": None}, "num_hidden_layers"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(change, word, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model("mixtral")[0] | change))
    assert word in refusal(tmp_path).replace(str(tmp_path), "")


@pytest.mark.parametrize("kept_bytes", [None, 0, 100, -1], ids=["deleted", "empty", "half a header", "a byte short"])
def test_a_damaged_shard_is_named(kept_bytes, tmp_path):
    shard = write_checkpoint(tmp_path, *tiny_model("mixtral"), shards=2) / "model-1-of-2.safetensors"
    if kept_bytes is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:kept_bytes])
    assert shard.name in refusal(tmp_path)


def test_other_formats_are_named(tmp_path):
    (tmp_path / "model.Q4_0.gguf").touch()
    assert "GGUF" in refusal(tmp_path)
    assert "GGUF" in refusal(tmp_path / "model.Q4_0.gguf")
    (tmp_path / "model.Q4_0.gguf").rename(tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(tiny_model("mixtral")[0]))
    assert "PyTorch pickle" in refusal(tmp_path)
