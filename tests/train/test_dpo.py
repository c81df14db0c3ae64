"""Preference tuning, against TRL's. `fixtures/make_dpo.py` recorded that."""

import csv
import itertools
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.models.hf.conversation import shared_length
from pagedmoe.models.lora import run_folder
from pagedmoe.models.weights.source import open_model
from pagedmoe.train import evaluate, finetune
from pagedmoe.train.data import DataOptions, Purpose, batches, load_examples, preview
from pagedmoe.train.experts import Pair
from pagedmoe.train.forward import originals
from support import templates
from support.data_files import marked
from support.stepping import load
from support.tiny import FIXTURES, write_tiny_model
from support.tiny_training import DPO_BETA, LENGTH, PAIRS
from support.training import Training, assert_gradients_close, packed

USER, YES, NO = ({"role": role, "content": text} for role, text in [("user", "Hi"), *(("assistant", x) for x in "YN")])
SIDES = [f"<bos><turn>user\nHi<end>\n<turn>assistant\n«{answer}<end>»\n" for answer in "YN"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "granite")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return templates.tokenizer_with(tmp_path_factory.mktemp("tokenizer"))


def pairs(data, tokenizer, **options):
    return load_examples(data, tokenizer, DataOptions(**options), purpose=Purpose(sides=2))


@pytest.mark.parametrize(("share", "micro_batch_size"), [(1, 2), (0.25, 1)], ids=["resident", "paged"])
def test_the_loss_figures_and_gradients_match_trl(model, share, micro_batch_size):
    options, recorded = {"raw": True, "max_length": LENGTH}, np.load(FIXTURES / "dpo.npz")
    [batch] = batches(pairs(PAIRS, open_model(str(model)).tokenizer, **options), DataOptions(**options), 2, None)
    assert batch.segment_ids.max(1).tolist() == [2, 4]
    loaded = load(model, pack_experts=False, resident_experts=share)
    assert loaded.plan.paged == (share < 1)
    training = Training(loaded, objective="dpo", dpo_beta=DPO_BETA, router_loss=0.0, micro_batch_size=micro_batch_size)
    rest, expected = recorded["granite.gradients"], {}
    for key, (a, b) in sorted(training.first.items()):
        d_a, d_b, rest = np.split(rest, [a.size, a.size + b.size])
        expected[key] = Pair(d_a.reshape(a.shape), d_b.reshape(b.shape))
    assert not len(rest)
    assert_gradients_close(training.gradients(batch), expected, 1e-4)
    training.restart()
    metrics = training.step(batch)
    figures = [metrics.loss, *(metrics.figures[name] for name in ("accuracy", "margin", "chosen_reward"))]
    np.testing.assert_allclose(figures, recorded["granite.figures"], rtol=1e-4)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=4), min_size=8, max_size=8))
def test_a_token_takes_anothers_experts_just_where_its_pair_has_the_same_text_so_far(examples):
    batch = packed([[(tokens, 1) for tokens in examples[first : first + 4]] for first in (0, 4)], 16)
    expected = np.arange(32).reshape(2, 16)
    for row, segment in itertools.product((0, 1), (2, 4)):
        first, second = (np.flatnonzero(batch.segment_ids[row] == number) for number in (segment - 1, segment))
        same = shared_length(batch.tokens[row, first].tolist(), batch.tokens[row, second].tolist())
        expected[row, second[:same]] = expected[row, first[:same]]
    assert jax.jit(originals)(batch.tokens, batch.positions, batch.segment_ids).tolist() == expected.ravel().tolist()


@pytest.mark.slow
def test_a_run_learns_a_preference_resumes_bit_for_bit_and_agrees_with_eval(model, tmp_path):
    rows = [{"prompt": f"{n}:", "chosen": "yes", "rejected": "no"} for n in range(24)]
    shared = {"objective": "dpo", "raw": True, "eval_answers": 0, "dtype": "float32"}
    options = shared | {"model": model, "max_length": LENGTH, "steps": 6, "learning_rate": 0.01, "lora_dropout": 0.1}
    whole = finetune(rows, tmp_path / "whole", eval_fraction=0.25, **options)
    first, last = (entry for entry in whole.log if "eval_loss" in entry)
    assert (first["eval_accuracy"], first["eval_margin"], last["eval_accuracy"]) == (0.5, 0, 1)
    assert first["eval_loss"] == pytest.approx(np.log(2)) and whole.log[-2]["margin"] > 0
    assert (
        finetune(rows, tmp_path / "parts", eval_fraction=0.25, on_step=lambda x: np.equal(x["step"], 4), **options).step
        == 4
    )
    assert finetune(rows, tmp_path / "parts", eval_fraction=0.25, **options).log[-1] == last
    for item in run_folder.ADAPTER, run_folder.OPTIMISER:
        checkpoints = (run_folder.find_checkpoint(str(tmp_path / name)) for name in ("whole", "parts"))
        jax.tree.map(np.testing.assert_array_equal, *(run_folder.read_arrays(one, item) for one in checkpoints))
    base, tuned = evaluate(tmp_path / "whole/held_out.jsonl", whole, **shared)
    for result, entry in (base, first), (tuned, last):
        assert result.figures == pytest.approx({name: entry[f"eval_{name}"] for name in result.figures}, abs=1e-4)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Y", "rejected": "N"},
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"prompt": "Hi", "chosen": [YES], "rejected": [NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "Hi", "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES]},
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": {"from": "gpt", "value": "Y"}, "rejected": NO},
    ],
    ids=["text", "messages", "mixed", "implicit", "ultrafeedback", "llama-factory"],
)
def test_each_layout_gives_the_same_pair_in_json_and_in_csv(row, tokenizer, tmp_path):
    with (tmp_path / "pairs.csv").open("w") as file:
        cells = [x if isinstance(x, str) else json.dumps(x) for x in row.values()]
        csv.writer(file, delimiter=";").writerows([["My pairs"], [name.title() for name in row], cells])
    for data in [row], tmp_path / "pairs.csv":
        assert marked(pairs(data, tokenizer), tokenizer) == SIDES


def test_raw_texts_share_their_prompt_and_columns_can_be_named(tokenizer):
    row = {"chosen": "Sky is blue", "rejected": "Sky is green"}
    assert marked(pairs([row], tokenizer, raw=True), tokenizer) == [
        f"<bos>Sky is« {x}<eos>»" for x in ("blue", "green")
    ]
    names = {"prompt_column": "q", "chosen_column": "a", "rejected_column": "b"}
    examples = pairs([{"Q": "Hi", "a": "Y", "b": "N"}], tokenizer, **names)
    assert marked(examples, tokenizer) == SIDES and "[[N<end>]]" in preview(examples, tokenizer, DataOptions())


def test_a_pair_shares_a_sequence_and_what_is_lost_is_counted(tokenizer):
    rows = [("a", "bcdefghijk", "x"), ("abcdef", "x", "y"), ("a", "x", "x")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows]
    examples = pairs(rows, tokenizer, raw=True, max_length=12)
    assert marked(examples, tokenizer) == ["<bos>a«bcdefg»", "<bos>a«x<eos>»"] and list(examples.sequences) == [[0, 1]]
    assert {kind: x.rows for kind, x in examples.remarks.items()} == {"cut": 1, "left_out": 1, "alike": 1}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": "Hi", "chosen": "The one", "rejected": "The other"}, "name it with --prompt_column"),
        ({"prompt": "Hi", "chosen": "Y", "rejected": None}, "needs both chosen and rejected"),
        ({"prompt": "Hi", "chosen": "Y", "rejected": " "}, "rejected is empty"),
        ({"chosen": [USER, YES], "rejected": [USER | {"content": "Yo"}, NO]}, "begin differently"),
    ],
)
def test_a_bad_pair_is_named(row, words, tokenizer):
    with pytest.raises(UserError, match=f"row 1: .*{words}"):
        pairs([row], tokenizer)


def test_pairs_without_the_objective_name_it(tokenizer):
    with pytest.raises(UserError, match="add --objective=dpo"):
        load_examples(PAIRS, tokenizer, DataOptions())
