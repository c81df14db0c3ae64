"""Real weights: the default model's, and a dense model's."""

import json

import numpy as np
import pytest

from pagedmoe.models.weights.source import DEFAULT_MODEL
from pagedmoe.serve import LLM, SamplingParams
from support.stepping import Stepper, load
from support.tiny import FIXTURES

pytestmark = [pytest.mark.granite, pytest.mark.usefixtures("optimised")]

CASES = json.loads((FIXTURES / "granite_greedy.json").read_text())


@pytest.mark.parametrize(
    ("name", "model"), [("granite", DEFAULT_MODEL), ("smollm", "HuggingFaceTB/SmolLM2-135M-Instruct")]
)
def test_float32_gives_the_tokens_of_transformers(name, model):
    cases = json.loads((FIXTURES / f"{name}_greedy.json").read_text())
    llm = LLM(model, dtype="float32", max_model_len=128, max_num_seqs=4, max_num_batched_tokens=16)
    answers = llm.generate([case["prompt"] for case in cases], SamplingParams(max_tokens=24, temperature=0))
    for answer, case in zip(answers, cases, strict=True):
        assert answer.prompt_token_ids == case["prompt_ids"]
        assert answer.token_ids == case["token_ids"]
        np.testing.assert_allclose([token.logprob for token in answer.tokens], case["logprobs"], atol=2e-3, rtol=0)


@pytest.mark.parametrize("kernels", ["", "xla"], ids=["best", "xla"])
def test_bfloat16_logits_are_identical_at_every_residency(kernels, monkeypatch):
    monkeypatch.setenv("PAGEDMOE_CPU_KERNELS", kernels)
    prompt, answer = CASES[0]["prompt_ids"], CASES[0]["token_ids"][:7]

    def logits(resident_experts, **options):
        stepper = Stepper(load(DEFAULT_MODEL, dtype="bfloat16", resident_experts=resident_experts, **options))
        rows = [stepper.feed(prompt, bucket=16), *(stepper.feed([token]) for token in answer)]
        assert (stepper.traffic[-1].misses > 0) == (resident_experts < 1)
        return np.concatenate(rows)

    resident = logits(1, pack_experts=False)
    assert resident[len(prompt) - 1 : -1].argmax(1).tolist() == answer
    for resident_experts in (0.5, 0.125):  # Four slots are fewer than the eight experts of one token.
        np.testing.assert_array_equal(logits(resident_experts), resident)
