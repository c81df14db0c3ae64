"""Runs an engine with a drafting layer, and overhears that layer's logits."""

from unittest import mock

import jax
import numpy as np

from pagedmoe.serve import LLM, SamplingParams
from pagedmoe.serve.step import on_device
from support import drafters, tiny

PARAMS = [
    SamplingParams(
        temperature=0,
        seed=index + 1,
        max_tokens=drafters.ANSWER_TOKENS,
        ignore_eos=True,
        logit_bias=dict.fromkeys(favoured, drafters.BIAS),
    )
    for index, (_, favoured) in enumerate(drafters.REQUESTS)
]
PROMPTS = [prompt for prompt, _ in drafters.REQUESTS]


class Overheard:
    def __init__(self, folder, **options):
        sizes = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
        self.llm = LLM(folder, dtype="float32", speculative_tokens=drafters.DRAFTS, **sizes | options)
        self.engine, self._heard = self.llm._engine, []
        self.engine.executor.bucket = lambda tokens: 16  # One program is enough.
        self.engine.executor.keeps_programs = False

    def run(self):
        """The answers, and logits by request, by the answer's token that they follow, and by turn."""
        guess, deliver, logits, counts, self._heard[:] = on_device.guess, self.engine._deliver, {}, {}, []

        def listening(found, settings, *others):
            jax.debug.callback(lambda *x: self._heard.append(x), found, settings.seeds[:, 1], settings.positions)
            return guess(found, settings, *others)

        def delivering(chunk, answer, sampled, drafts):
            deliver(chunk, answer, sampled, drafts)
            jax.effects_barrier()
            for found, seeds, positions in self._heard:
                for row in np.flatnonzero(np.asarray(seeds) == answer.params.seed):
                    key = answer.params.seed - 1, answer.generated - 1, int(positions[row]) - answer.generated
                    if 0 <= key[2] < len(drafts):
                        counts[key[:2]], logits[key] = len(drafts), np.asarray(found[row])[:: drafters.STRIDE]

        with mock.patch.object(on_device, "guess", listening), mock.patch.object(self.engine, "_deliver", delivering):
            answers = [completion.token_ids for completion in self.llm.generate(PROMPTS, PARAMS)]
        assert len(logits) == sum(counts.values())
        return answers, logits


def overheard(folder, **options):
    return Overheard(folder, **options).run()


def assert_as_transformers(name, answers, logits):
    with np.load(tiny.FIXTURES / "drafts.npz") as recorded:
        assert answers == recorded[f"{name}.answers"].tolist()
        expected = recorded[f"{name}.logits"]
    assert len(logits) > 50 and {turn for *_, turn in logits} == set(range(drafters.DRAFTS))
    np.testing.assert_allclose(list(logits.values()), [expected[key] for key in logits], atol=1e-4, rtol=0)
