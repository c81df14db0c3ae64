"""Sampled frequencies against a NumPy reference that sorts."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from pagedmoe.kernels.backend import Backend
from pagedmoe.kernels.sampling.settings import SamplerSettings
from pagedmoe.kernels.sampling.truncation import cut_by_candidates, cut_by_digits
from pagedmoe.serve.step.sampler import SamplerState, guess, sample

ROWS, VOCABULARY, VALID_IDS = 8000, 160, 150
RANDOM = np.random.RandomState(0)
LOGITS = RANDOM.standard_normal((2, VOCABULARY)).astype(np.float32)
LOGITS[:, 7] = 4, 3  # The draft, which is likely enough to be right often.
PROMPT, ANSWER = [3, 7, 20], [5, 5, 9]
NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
CASES = {
    "plain": {},
    "hot": {"temperature": 1.7},
    "top_k": {"top_k": 5},
    "top_k_past_the_candidates": {"top_k": 100},
    "top_p": {"top_p": 0.6, "temperature": 0.9},
    "top_p_past_the_candidates": {"top_p": 0.95},
    "all_cuts": {"min_p": 0.05, "top_k": 12, "top_p": 0.8},
    "penalties": {"presence_penalty": -0.5, "frequency_penalty": 0.7, "repetition_penalty": 1.4, "bias": {5: 3.0}},
    "mask": {"allowed": [*range(1, VOCABULARY, 2)], "top_k": 20},
}
_sample = jax.jit(sample, static_argnums=(3, 4))


def probabilities(logits, answer, case):
    logits, options = logits.astype(np.float64), NEUTRAL | case
    for token, bias in case.get("bias", {}).items():
        logits[token] += bias
    for token in {*PROMPT, *answer}:
        logits[token] *= options["repetition_penalty"] ** (-1 if logits[token] > 0 else 1)
    for token in set(answer):
        logits[token] -= options["presence_penalty"] + options["frequency_penalty"] * answer.count(token)
    allowed = [token for token in case.get("allowed", range(VOCABULARY)) if token < VALID_IDS]
    weights = np.zeros(VOCABULARY)
    weights[allowed] = softmax(logits[allowed] / options["temperature"])
    weights[weights < options["min_p"] * weights.max()] = 0
    order = np.argsort(-weights)
    weights[order[options["top_k"] or VOCABULARY :]] = 0
    weights /= weights.sum()
    weights[order[np.cumsum(weights[order]) - weights[order] >= options["top_p"]]] = 0
    return weights / weights.sum()


def arguments(case, drafts, logits=LOGITS):
    """Each row has its own seed or its own position."""

    def rows(value, dtype):
        return np.repeat(np.array(value, dtype)[None], ROWS, axis=0)

    counts, bias, bits = np.zeros(VOCABULARY), np.zeros(VOCABULARY), np.zeros(VOCABULARY, bool)
    counts[PROMPT] = 1
    np.add.at(counts, ANSWER, 2)
    bias[list(case.get("bias", {}))] = list(case.get("bias", {}).values())
    bits[case.get("allowed", slice(None))] = True
    index = np.arange(ROWS, dtype=np.int32)
    settings = SamplerSettings(
        lanes=index,
        seeds=np.stack([0 * index, index // 50], 1).astype(np.uint32),
        positions=2 * (index % 50),
        drafts=rows(drafts, np.int32),
        adjusted=rows("bias" in case, bool),
        wants_alternatives=rows(False, bool),
        allowed=rows(np.packbits(bits, bitorder="little").view(np.int32), np.int32),
        **{name: rows((NEUTRAL | case)[name], np.int32 if name == "top_k" else np.float32) for name in NEUTRAL},
    )
    state = SamplerState(0 * index, rows(counts, np.int32), rows(bias, np.float32))
    return rows(logits[: 1 + len(drafts)], np.float32), settings, state, VALID_IDS, Backend("xla", "cpu")


def run(case, drafts, logits=LOGITS):
    scores, emitted, _ = jax.device_get(_sample(*arguments(case, drafts, logits)))
    return scores.tokens, emitted


def assert_drawn_from(tokens, expected):
    seen, expected = np.bincount(tokens, minlength=VOCABULARY), expected * len(tokens)
    assert not seen[expected == 0].any() and seen[expected > 15].all()
    rare, common = (expected > 0) & (expected < 5), expected >= 5
    cells = [[*counts[common], *([counts[rare].sum()] if rare.any() else [])] for counts in (seen, expected)]
    assert chisquare(*cells).pvalue > 1e-3


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_frequencies_pass_a_chi_squared_test_with_and_without_drafts(name):
    case = CASES[name]
    plain, emitted = run(case, [])
    assert (emitted == 1).all()
    assert_drawn_from(plain[:, 0], probabilities(LOGITS[0], ANSWER, case))

    tokens, emitted = run(case, [7])
    np.testing.assert_array_equal(tokens[:, 0], plain[:, 0])
    np.testing.assert_array_equal(emitted, 1 + (tokens[:, 0] == 7))
    assert_drawn_from(tokens[emitted == 2, 1], probabilities(LOGITS[1], [*ANSWER, 7], case))


def test_a_drafting_layer_with_the_models_logits_is_right_at_any_temperature():
    logits, *others = arguments(case := {"temperature": 2.0}, [])
    tokens = run(case, [])[0][:, 0]
    assert len(set(tokens)) > 10
    np.testing.assert_array_equal(jax.jit(guess, static_argnums=(3, 4))(logits[:, 0], *others), tokens)


@pytest.mark.parametrize("case", [{"temperature": 0}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}], ids=str)
def test_the_narrowest_settings_take_the_likeliest_id_that_the_tokenizer_has(case):
    logits = LOGITS.copy()
    logits[:, VALID_IDS], logits[:, 0] = 50, -np.inf
    assert (run(case, [], logits)[0] == 7).all()


@pytest.mark.parametrize("cut", [cut_by_candidates, cut_by_digits])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("top")])
def test_each_platforms_cut_keeps_the_tokens_that_sorting_does(cut, name):
    cases, logits = [CASES[name], {}, {"top_k": 12, "top_p": 0.8}], LOGITS[0, :VALID_IDS]
    temperature, top_k, top_p = (
        np.array([[(NEUTRAL | case)[setting]] for case in cases]) for setting in ("temperature", "top_k", "top_p")
    )
    kept = np.isfinite(jax.jit(cut)((logits - logits.max()) / temperature, top_k, top_p))
    np.testing.assert_array_equal(kept, [probabilities(LOGITS[0], [], case)[:VALID_IDS] > 0 for case in cases])
