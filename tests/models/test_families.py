"""What only some families have. `test_logits.py` compares them all with transformers."""

import ml_dtypes
import numpy as np
import pytest

from pagedmoe.models.weights.source import open_model
from support.checkpoints import all_weights, refusal
from support.gguf_files import contents, converted, write
from support.stepping import Stepper, load
from support.tiny import PROMPT, tiny_model, write_checkpoint, write_tiny_model

BIAS = "mlp.gate.e_score_correction_bias"


def test_a_layer_for_multi_token_prediction_is_skipped_and_any_other_is_surplus(tmp_path):
    config, tensors = tiny_model("glm")
    more = tensors | {name.replace(".2.", ".3.", 1): x for name, x in tensors.items() if "layers.2." in name}
    assert "no use for, such as model.layers.3." in refusal(write_checkpoint(tmp_path / "more", config, more))
    ahead = write_checkpoint(tmp_path / "ahead", config, more | {"model.layers.3.eh_proj.weight": np.ones((32, 64))})
    np.testing.assert_equal(all_weights(ahead), all_weights(write_tiny_model(tmp_path / "plain", "glm")))


def test_a_ggufs_block_count_includes_such_a_layer(tmp_path):
    metadata, tensors = contents(plain := converted(tmp_path, "glm"))
    metadata |= {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    tensors |= dict.fromkeys(["blk.3.nextn.eh_proj.weight", "blk.3.attn_q.weight"], tensors["blk.0.attn_q.weight"])
    ahead = write(tmp_path / "ahead.gguf", metadata, tensors)
    assert open_model(str(ahead)).architecture == open_model(str(plain)).architecture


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


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("glm", {"n_group": 5}, "n_group"),
        ("glm", {"topk_group": 5}, "topk_group"),
        ("glm", {"num_experts_per_tok": 7}, "cannot choose 7 of 12"),
        ("glm", {"partial_rotary_factor": 0.2}, "partial_rotary_factor=0.2"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("qwen3_dense", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(name, change, words, tmp_path):
    config, tensors = tiny_model(name)
    assert words in refusal(write_checkpoint(tmp_path, config | change, tensors))
