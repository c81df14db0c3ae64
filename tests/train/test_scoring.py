"""Marking answers, and the intervals of their means."""

import numpy as np
import pytest
from scipy import stats

from pagedmoe.common.errors import UserError
from pagedmoe.train.evaluation.scoring import Scoring
from pagedmoe.train.evaluation.tally import Tally


@pytest.mark.parametrize(
    ("answer", "expected", "pattern", "right"),
    [
        (" billing\n", "billing", None, {"exact_match"}),
        ("Billing", "billing", "(?i)(billing|repair)", {"pattern_match"}),
        ("Billing", "billing", r"\w+", set()),
        ("<think>4?</think>\n{}", "<think>\n\n</think>\n\n{}", None, {"exact_match", "valid_json"}),
        ("NaN", "1", None, set()),
        ("#### 2, no: #### 18", "9 * 2\n#### 18", r"#### (\d+)", {"pattern_match"}),
        ("It is 18.", "18", r"is (\d+)", {"pattern_match"}),
        ("none", "nothing", r"(\d+)", set()),
    ],
)
def test_an_answers_figures(answer, expected, pattern, right):
    assert {name for name, x in Scoring(pattern=pattern).figures(answer, expected, {}).items() if x} == right


def test_a_users_function_by_file_by_module_or_itself(tmp_path):
    (tmp_path / "mine.py").write_text("def score(answer, expected, row):\n    return len(answer) * row['n']")
    for metric, score in (f"{tmp_path}/mine.py:score", 6), ("operator:lt", 1), (lambda answer, expected: 0.5, 0.5):
        assert Scoring(metric=metric).figures("ab", "c", {"n": 3})["score"] == score


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pattern": "("}, "not a regular expression"),
        ({"metric": "mine.py"}, "FILE.py:NAME"),
        ({"metric": "absent.py:score"}, "Cannot load score from absent.py"),
        ({"metric": lambda answer: 1}, "must be a function of"),
        ({"metric": lambda answer, expected: None}, "returned None"),
        ({"metric": lambda answer, expected: float("nan")}, "returned nan"),
        ({"metric": lambda answer, expected: 1 / 0}, "failed on the answer 'a' .*ZeroDivisionError"),
        ({"max_tokens": 0}, "at least 1"),
    ],
)
def test_a_bad_pattern_or_function_is_named(options, words):
    with pytest.raises(UserError, match=words):
        Scoring(**options).figures("a", "b", {})


def tally(name, values, counts=None):
    found = Tally()
    for value, count in zip(values, counts or [1] * len(values), strict=True):
        found.add({name: value}, count)
    return found


@pytest.mark.parametrize("right", [0, 2, 20])
def test_a_share_has_wilsons_interval(right):
    found = tally("exact_match", [1] * right + [0] * (20 - right)).intervals()["exact_match"]
    assert found == pytest.approx(tuple(stats.binomtest(right, 20).proportion_ci(method="wilson")), abs=1e-6)


def test_means_and_their_changes_have_students_intervals():
    before, after = np.random.default_rng(0).normal(size=(2, 9))
    base, tuned = tally("score", before), tally("score", after)
    assert base.intervals()["score"] == pytest.approx(tuple(stats.ttest_1samp(before, 0).confidence_interval()))
    change, ends = tuned.changes(base)["score"]
    assert (change, *ends) == pytest.approx(
        ((after - before).mean(), *stats.ttest_rel(after, before).confidence_interval())
    )
    assert tally("loss", [1, 8], [1, 2]).means() == {"loss": 3} and tally("loss", [1]).intervals() == {"loss": None}


def test_two_rows_that_improve_prove_no_gain_but_ten_do():
    lows = [tally("exact_match", [1] * n).changes(tally("exact_match", [0] * n))["exact_match"][1][0] for n in (2, 10)]
    assert lows[0] < 0 < lows[1]
