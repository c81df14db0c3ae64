"""Stages that fine-tune."""

import json
import math

from ...common.child import call_in_child
from ...common.files import write_whole
from ..bench.machine import this_machine
from ..bench.training import measure_training
from ..results import write_result
from ..workloads import Finetuning
from .sizes import GRANITE, options, timed_model
from .stages import STAGE_SECONDS, Setting, StageOutcome

_SIDES = {"resident": {}, "paged": {"resident_experts": 0.5}, "xla": {"kernels": "xla"}}
_EXAMPLE = "Each step trains on this one sentence, so its loss must fall."


def five_steps(setting: Setting) -> StageOutcome:
    """On one example, whose loss must fall. Paged steps must give the bits of resident ones."""
    losses, data = {}, setting.folder / "models" / "example.jsonl"
    write_whole(data, json.dumps({"text": _EXAMPLE}).encode())
    workload = _workload(setting, "five steps").model_copy(update={"data": str(data)})
    for side in ("resident", "paged"):
        model = options(setting, GRANITE, **_SIDES[side])
        training = call_in_child(measure_training, workload, model, time_limit=STAGE_SECONDS).training
        assert training is not None
        losses[side] = training.losses
    outcome = StageOutcome({"first_loss": losses["paged"][0], "last_loss": losses["paged"][-1]})
    outcome.require(all(map(math.isfinite, losses["paged"])), "a loss is not finite")
    outcome.require(losses["paged"][-1] < losses["paged"][0], "the loss did not fall")
    outcome.require(losses["paged"] == losses["resident"], f"the losses differ: {losses}")
    return outcome


def rates(setting: Setting, side: str) -> StageOutcome:
    this_machine()
    result = measure_training(_workload(setting, side), options(setting, timed_model(setting), **_SIDES[side]))
    assert result.training is not None
    file = f"{'baselines' if side == 'xla' else 'results'}/fine-tuning-{side}.json"
    write_result(result, setting.folder / file)
    figures = {"model": result.resolved["model_shape"], "backend": result.backend}
    return StageOutcome(figures | {"tokens_per_s": result.training.tokens_per_s, "result": file})


def _workload(setting: Setting, name: str) -> Finetuning:
    length = 64 if setting.on_cpu else 1024
    return Finetuning(
        name=name, steps=5, measured_steps=4, batch_size=1, max_length=length, warmup_steps=0, learning_rate=1e-3
    )
