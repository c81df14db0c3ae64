"""The order, limits and record of `check --full`. The real stages run in `test_install.py`."""

import json

import numpy as np
import pytest

from pagedmoe.cli.main import main
from pagedmoe.common.child import ChildError
from pagedmoe.compare.acceptance import run, sizes
from pagedmoe.compare.acceptance.stages import STAGES, Setting, StageOutcome
from pagedmoe.compare.acceptance.static_offload import statically_offloaded
from pagedmoe.models.machine.hardware import Hardware
from pagedmoe.models.weights.source import open_model
from support import stepping
from support.tiny import PROMPT, write_tiny_model


@pytest.fixture
def stages(monkeypatch):
    """What each stage does, by name; and under `ran`, those that have."""
    behaviour = {"ran": []}

    def call(function, setting, time_limit, log):
        behaviour["ran"].append(name := function.__self__.name)
        if isinstance(action := behaviour.get(name, StageOutcome({"n": 1})), Exception):
            raise action
        return action

    monkeypatch.setattr(run, "call_in_child", call)
    return behaviour


def accept(folder, *flags):
    status = main(["check", "--full", f"--output_dir={folder}", *flags])
    record = json.loads((folder / "acceptance.json").read_text())
    return status, record, {stage["name"]: (stage["status"], stage["reason"]) for stage in record["stages"]}


def test_every_stage_gets_a_status_and_a_cause(stages, tmp_path, capsys):
    stages |= {
        "kernels": StageOutcome(problems=["a | b\n<script>"]),
        "residencies": ChildError("its process ended with signal 11"),
        "paged_qwen3": ChildError("it did not finish in 900 s", timed_out=True),
        "server_burst": ChildError("ModuleNotFoundError: No module named 'fastapi'"),
    }
    status, record, found = accept(tmp_path)
    assert (status, record["complete"], list(found)) == (1, True, [stage.name for stage in STAGES])
    assert found["pinned_memory"] == ("skipped", "It needs a GPU")
    assert found["server_burst"] == ("skipped", "It needs the library fastapi")
    assert [found[name][0] for name in ("kernels", "residencies", "paged_qwen3")] == ["failed"] * 3
    assert found["fine_tuning"] == ("passed", None)
    page = (tmp_path / "summary.md").read_text()
    assert page == capsys.readouterr().out and "a / b &lt;script> |" in page and "signal 11" in page


def test_a_later_call_goes_on_and_then_repeats_what_failed(stages, tmp_path, monkeypatch):
    clock = iter([0, *range(1, 9), *[10**6] * 100])
    stages |= {"kernels": StageOutcome(problems=["wrong"]), "fine_tuning": ChildError("cut short", timed_out=True)}
    with monkeypatch.context() as patch:
        patch.setattr(run.time, "monotonic", lambda: next(clock))
        status, record, found = accept(tmp_path, "--minutes=1")
    assert (status, record["complete"], stages["ran"]) == (1, False, ["kernels", "residencies", "fine_tuning"])
    assert found["fine_tuning"][0] == found["serving_xla"][0] == "skipped" and found["residencies"][0] == "passed"
    stages.clear()
    stages["ran"] = []
    status, record, found = accept(tmp_path)
    assert (status, record["complete"]) == (0, True)
    assert (stages["ran"][0], stages["ran"][-1]) == ("fine_tuning", "kernels") and "residencies" not in stages["ran"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--full"], "add --output_dir"),
        (["--minutes=3"], "--minutes needs --full"),
        (["--full", "--platform=gpu-h100-1"], "--platform does not apply to --full"),
        (["--full", "--output_dir=x", "--minutes=0"], "must be above 0"),
        (["--full", "--output_dir=/dev/null/x"], "Cannot write in"),
    ],
)
def test_bad_flags(flags, message, capsys):
    assert main(["check", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"cpu"', '"gpu"', "another machine"), ("{", "", "cannot be read")]
)
def test_a_record_of_something_else_is_left_alone(old, new, message, stages, tmp_path, capsys):
    accept(tmp_path)
    path = tmp_path / "acceptance.json"
    path.write_text(text := path.read_text().replace(old, new))
    assert main(["check", "--full", f"--output_dir={tmp_path}"]) == 1
    assert message in capsys.readouterr().err and path.read_text() == text


@pytest.mark.parametrize(
    ("name", "resident", "device", "host", "layers"),
    [
        (sizes.QWEN, True, 75, 120, 48),
        (sizes.GEMMA, True, 75, 120, 60),
        (sizes.QWEN, True, 22, 120, 14),
        (sizes.QWEN, False, 22, 120, 48),
        (sizes.QWEN, False, 22, 28, 17),
    ],
)
def test_models_are_whole_where_they_fit(name, resident, device, host, layers, tmp_path):
    setting = Setting(Hardware("gpu", "GPU", "9.0", 1, (device * 2**30,)), host * 2**30, tmp_path)
    source, whole = open_model(sizes.options(setting, name, resident=resident).model), open_model(name).architecture
    assert (len(source.architecture.layers), source.architecture.moe) == (layers, whole.moe)
    assert source.tokenizer.encode("a") == [97] and (source.name == name) == (layers == len(whole.layers))


@pytest.mark.slow
def test_static_offload_gives_the_same_logits_and_misses_every_expert_that_it_does_not_keep(tmp_path):
    paged = stepping.load(write_tiny_model(tmp_path, "granite"), resident_experts=0.5)
    ours, theirs = stepping.Stepper(paged), stepping.Stepper(statically_offloaded(paged))
    for token in PROMPT[:6]:
        np.testing.assert_array_equal(theirs.feed([token]), ours.feed([token]))
        step = theirs.traffic[-1]
        assert step.misses == sum(
            (sizes[quota:] > 0).sum() for sizes, quota in zip(step.sizes, paged.plan.quotas, strict=True)
        )
