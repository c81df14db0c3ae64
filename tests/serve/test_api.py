"""The public Python API."""

import numpy as np
import pytest

from pagedmoe.serve import LLM, SamplingParams, UserError
from support.serving import VALID_IDS

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2, prompt_logprobs=0)


def test_text_ids_and_messages_are_answered_in_order(llm, reference):
    completions = llm.generate(["Hi", np.array([5, 6, 7]), [{"role": "user", "content": "Hi"}]], GREEDY)
    prompts = [[256, *b"Hi"], [5, 6, 7], [256, 258, *b"user\nHi", 259, 10, 258, *b"assistant\n"]]
    for completion, prompt in zip(completions, prompts, strict=True):
        ids = prompt + completion.token_ids
        expected = reference(ids)[:-1, :VALID_IDS]
        assert (completion.prompt_token_ids, completion.finish_reason) == (prompt, "length")
        assert completion.token_ids == expected[-8:].argmax(1).tolist()
        assert completion.text == bytes(token for token in completion.token_ids if token < 256).decode(errors="replace")
        logprobs = [token.logprob for token in [*completion.prompt_tokens, *completion.tokens]]
        np.testing.assert_allclose(logprobs, expected[range(len(expected)), ids[1:]], atol=1e-4, rtol=0)
        likeliest = [[other for other, _ in token.alternatives] for token in completion.tokens]
        assert likeliest == np.argsort(-expected[-8:])[:, :2].tolist()


def test_each_prompt_may_have_its_own_params(llm):
    params = [SamplingParams(max_tokens=count, logit_bias={97: 100}) for count in (1, 3)]
    assert [completion.text for completion in llm.generate(["x", "y"], params)] == ["a", "aaa"]
    assert [completion.text for completion in llm.generate("one prompt", params[1])] == ["aaa"]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        (["a", []], None, "empty"),
        (["a", [999]], None, "999"),
        ([1, 2], None, "list of prompts"),
        (["a"], [GREEDY, GREEDY], "one for each"),
        (["a" * 2080], GREEDY, "maximum context length"),
    ],
)
def test_a_refused_call_leaves_nothing_queued(llm, engine, prompts, params, cause):
    with pytest.raises(UserError, match=cause):
        llm.generate(prompts, params)
    assert not engine.busy


@pytest.mark.parametrize("settings", [{"max_tokens": 2.5}, {"seed": "1"}, {"stop": [1]}, {"logit_bias": {"a": 1}}])
def test_params_of_the_wrong_type_are_refused_by_name(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        SamplingParams(**settings)


def test_limits_that_the_model_cannot_meet_are_refused(chat_model):
    with pytest.raises(UserError, match="4096 positions"):
        LLM(chat_model, max_model_len=5000)
    with pytest.raises(UserError, match="max_num_seqs"):
        LLM(chat_model, max_num_seqs=0)
