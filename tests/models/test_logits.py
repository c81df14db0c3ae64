"""Logits against transformers', and across the ways that one model can be stored."""

import re

import ml_dtypes
import numpy as np
import pytest

from support.stepping import load, prefill_then_decode
from support.tiny import FIXTURES, LOGIT_STRIDE, PROMPT, tiny_model, write_checkpoint

EXPECTED = dict(np.load(FIXTURES / "logits.npz"))


def assert_matches(name, folder):
    logits = prefill_then_decode(load(folder), PROMPT)
    np.testing.assert_allclose(logits[:, ::LOGIT_STRIDE], EXPECTED[name], atol=1e-4, rtol=0)


def fuse_experts(tensors):
    """Mixtral as transformers 5 holds it in memory."""
    fused = {
        name.replace("block_sparse_moe", "mlp"): value for name, value in tensors.items() if ".experts." not in name
    }
    for layer in range(2):
        w1, w2, w3 = (
            np.stack([tensors[f"model.layers.{layer}.block_sparse_moe.experts.{e}.w{n}.weight"] for e in range(4)])
            for n in (1, 2, 3)
        )
        fused[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = np.concatenate([w1, w3], axis=1)
        fused[f"model.layers.{layer}.mlp.experts.down_proj"] = w2
    return fused


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): value for name, value in tensors.items()}


STORED_FORMS = {
    "as_saved": lambda tensors: tensors,
    "fused_experts": fuse_experts,
    "float16": lambda tensors: {name: value.astype(np.float16) for name, value in tensors.items()},
    "bfloat16": lambda tensors: {name: value.astype(ml_dtypes.bfloat16) for name, value in tensors.items()},
    "copied_head": lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]},
    "head_only": renamed("model.embed_tokens", "lm_head"),
    "no_language_model_prefix": renamed(r"language_model\.", ""),
    "older_prefix": renamed(r"^model\.language_model\.", "language_model.model."),
}
OTHER_FORMS = {
    "mixtral": ["fused_experts", "float16", "bfloat16"],
    "granite": ["copied_head", "head_only"],
    "gemma4": ["no_language_model_prefix", "older_prefix"],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_float32_logits_match_transformers(name, tmp_path):
    config, tensors = tiny_model(name)
    for index, form in enumerate(["as_saved", *OTHER_FORMS.get(name, [])]):
        assert_matches(name, write_checkpoint(tmp_path / form, config, STORED_FORMS[form](tensors), shards=index + 1))
