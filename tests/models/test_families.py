"""What only some families have. `test_logits.py` compares them all with transformers."""

import json

import ml_dtypes
import numpy as np
import pytest

from pagedmoe.kernels.delta_rule.inputs import Sizes
from pagedmoe.models.readers.gguf.blocks import BLOCK_TYPES
from pagedmoe.models.readers.gguf.recurrence import restored
from pagedmoe.models.readers.stored import Stored
from pagedmoe.models.weights.source import open_model
from support.checkpoints import refusal
from support.gguf_files import random_blocks
from support.stepping import Stepper, load
from support.tiny import PROMPT, seeded_tensor, tiny_model, write_checkpoint

BIAS = "mlp.gate.e_score_correction_bias"


@pytest.mark.slow
def test_a_bfloat16_model_chooses_by_the_exact_bias_at_every_residency(tmp_path, optimised):
    """Adding one number to every expert's bias changes no choice, unless the biases are rounded."""
    config, tensors = tiny_model("glm")
    raised = {name: values + 256 for name, values in tensors.items() if name.endswith(BIAS)}
    assert all(len(np.unique(values.astype(ml_dtypes.bfloat16))) < 3 for values in raised.values())

    def logits(name, tensors, **options):
        model = load(write_checkpoint(tmp_path / name, config, tensors), dtype="bfloat16", **options)
        return Stepper(model).feed(PROMPT[:16])

    expected = logits("plain", tensors)
    np.testing.assert_array_equal(logits("raised", tensors | raised), expected)
    np.testing.assert_array_equal(logits("paged", tensors, resident_experts=0.25), expected)


def widened(name, sizes, **changes):
    """A tiny model in which each of `sizes` has become another, in every axis."""
    config, tensors = tiny_model(name)
    return config | changes, {key: seeded_tensor(key, [sizes.get(n, n) for n in x.shape]) for key, x in tensors.items()}


def logits_of(folder, config, tensors, **options):
    return Stepper(load(write_checkpoint(folder, config, tensors), **options)).feed(PROMPT[:16])


@pytest.mark.slow
def test_gpt_oss_in_mxfp4_is_its_dequantised_twin_at_every_residency(tmp_path):
    """Its blocks are [outputs, inputs], and its plain matrices the transposes of that."""
    (config, twin), rng = widened("gpt_oss", {24: 64, 48: 128}, intermediate_size=64), np.random.default_rng(0)
    tensors, numbers = dict(twin), np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    for name in [name for name in twin if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        powers = rng.integers(121, 124, size=codes.shape[:3], dtype=np.uint8)
        tensors |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": powers}
        values = numbers[codes] * 2.0 ** (powers[..., None] - 127.0)
        twin[name] = np.ascontiguousarray(values.reshape(experts, outputs, inputs).mT, np.float32)
    quantised = config | {"quantization_config": {"quant_method": "mxfp4"}}
    resident = logits_of(tmp_path / "resident", quantised, tensors)
    np.testing.assert_allclose(resident, logits_of(tmp_path / "twin", config, twin), atol=1e-4, rtol=0)
    np.testing.assert_array_equal(logits_of(tmp_path / "paged", quantised, tensors, resident_experts=0.34), resident)


def test_deepseek_in_fp8_is_its_dequantised_twin(tmp_path):
    """The matrix that serving absorbs is held unquantised."""
    changes = {"intermediate_size": 32, "q_lora_rank": 32, "moe_intermediate_size": 32}
    (config, twin), rng = widened("deepseek", {24: 32}, **changes), np.random.default_rng(0)
    twin |= {name: seeded_tensor(name, (32, 32)) for name in twin if "experts." in name}
    twin |= {name: seeded_tensor(name, (24, 32)) for name in twin if "kv_a_proj" in name}
    tensors = dict(twin)
    for name in [name for name in twin if "proj" in name]:
        scales = rng.uniform(0.5, 2, size=-(-np.array(twin[name].shape) // 16)).astype(np.float32)
        tensors |= {name: twin[name].astype(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": scales}
        twin[name] = tensors[name].astype(np.float32) * scales.repeat(16, 0).repeat(16, 1)[: len(twin[name])]
    quantised = config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
    found = logits_of(tmp_path / "fp8", quantised, tensors)
    np.testing.assert_allclose(found, logits_of(tmp_path / "twin", config, twin), atol=1e-4, rtol=0)
    source = open_model(str(tmp_path / "fp8"))
    assert source.open_checkpoint().architecture == source.architecture


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0"])
def test_a_ggufs_value_heads_are_put_in_order_within_its_blocks(kind):
    """A block of the first two holds the inputs of two heads."""
    block, sizes = BLOCK_TYPES[kind], Sizes(2, 6, 128, 128, 4)
    encoded = block.decode(random_blocks(kind, (5, 768), 0))
    found = Stored("out", (5, 768), block.encoding, lambda _: encoded)
    stored = restored(found, "ssm_out", sizes)
    expected = encoded.values().reshape(5, 3, 2, 128).swapaxes(1, 2).reshape(5, 768)
    np.testing.assert_array_equal(stored.read().values(), expected)
    assert stored.read().encoding == stored.encoding


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen4"])
def test_a_quantised_hybrid_keeps_its_bits_when_paged_and_agrees_with_xla(tmp_path, optimised, name):
    sizes = ["head_dim", "linear_key_head_dim", "linear_value_head_dim", "moe_intermediate_size"]
    sizes += ["shared_expert_intermediate_size", "hc_lowrank", "ple_embed_dim", "indexer_budget"]
    config, _ = tiny_model(name)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"text_config": config["text_config"] | dict.fromkeys(sizes, 32)})
    )

    def logits(**options):
        stepper = Stepper(load(tmp_path, dtype="bfloat16", weight_dtype="int8", random_weights=True, **options))
        return np.concatenate([stepper.feed(PROMPT[:9], 16), stepper.feed(PROMPT[9:25])])

    resident = logits()
    np.testing.assert_array_equal(logits(resident_experts=0.34), resident)
    assert np.median(abs(logits(kernels="xla") - resident)) < 0.02 * resident.std()


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("glm", {"n_group": 5}, "n_group"),
        ("glm", {"topk_group": 5}, "topk_group"),
        ("glm", {"num_experts_per_tok": 7}, "cannot choose 7 of 12"),
        ("glm", {"partial_rotary_factor": 0.2}, "partial_rotary_factor=0.2"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek", {"qk_rope_head_dim": 7}, "must be even"),
        ("glm_flash", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("qwen3_5_dense", {"linear_num_value_heads": 5}, "5 linear value heads"),
        ("qwen3_5_dense", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen4_moe", {"indexer_budget": 16}, "indexer_compress_ratio divides"),
        ("qwen4_moe", {"ple_layer_ids": [0]}, "from 1 to 2"),
        ("qwen4_moe", {"ple_embed_dim": 21}, "2 n-gram heads for 21"),
        ("qwen4_moe", {"ple_embed_dim": 20, "heads_per_ngram": 4}, "rows of 5 values"),
        ("qwen4_moe", {"output_gate_type": "tanh"}, "output_gate_type"),
        ("qwen3_dense", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(name, change, words, tmp_path):
    config, tensors = tiny_model(name)
    assert words in refusal(write_checkpoint(tmp_path, config | change, tensors))
