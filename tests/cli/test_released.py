"""The first release's routing traces and bench results still open. `fixtures/make_released_records.py` made these."""

import json

from pagedmoe.cli.main import main
from pagedmoe.compare.planner import Settings
from pagedmoe.compare.report.mismatches import same_work
from pagedmoe.compare.results import read_result
from pagedmoe.compare.workloads import Finetuning
from pagedmoe.paging.trace import read_trace
from support.tiny import FIXTURES

RECORDS = FIXTURES / "released_records"


def test_a_trace_replays_to_the_same_misses(capsys):
    trace = RECORDS / "routing.trace"
    assert [step.decoding for step in read_trace(trace).steps] == [False] + [True] * 7
    assert main(["replay", f"--trace={trace}", "--resident_experts=0.5,0.75", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((RECORDS / "replay.json").read_text())


def test_a_workload_that_was_stored_with_the_default_rate_is_the_same_work():
    unset = Finetuning(steps=1)
    assert same_work(unset, Finetuning(steps=1, learning_rate=2e-4))
    assert not same_work(unset, Finetuning(steps=1, learning_rate=1e-4))
    assert json.loads(unset.model_dump_json())["learning_rate"] == 2e-4


def test_a_result_keeps_every_figure_and_its_settings_become_options():
    result, stored = read_result(RECORDS / "result.json"), json.loads((RECORDS / "result.json").read_text())
    assert json.loads(result.to_json()) == stored
    settings = Settings.of_flags(result.settings)
    assert (vars(settings.model) | vars(settings.engine)).items() >= stored["settings"].items()
