"""The Python API: `finetune`, `evaluate` and `export`, with the options of the commands."""

import dataclasses
import gc
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..common.errors import UserError
from ..models.loading.choice import Choice, named_adapters
from ..models.loading.options import ModelOptions
from ..models.lora import run_folder
from ..models.parallel import processes
from ..serve.memory.limits import EngineOptions
from .arguments import Arguments
from .data import Data, DataOptions
from .evaluation.scoring import Scoring
from .evaluation.side_by_side import ENGINE_OPTIONS, OBJECTIVE_OPTIONS, EvalOptions, Evaluation, Result
from .exporting.command import ExportOptions, run_export
from .job import TrainingJob, prepare
from .reporting.log import Entry, read_log
from .settings import LoraSettings, Recipe, RunOptions

type Place = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """What `finetune` left in its folder. It can stand for that folder's path.

    Attributes:
      step: The steps done, of `steps`.
      best: The path of the best checkpoint, if rows were held out.
      log: The entries of `log.jsonl`, those of earlier calls included.
    """

    output_dir: str
    step: int
    steps: int
    best: str | None
    log: Sequence[Entry] = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        return self.output_dir


def finetune(
    data: Data | None = None,
    output_dir: Place | None = None,
    *,
    on_step: Callable[[Entry], object] | None = None,
    on_eval: Callable[[Entry], object] | None = None,
    **options: Any,
) -> Run:
    """Starts or resumes the run in `output_dir`. `options` are the flags of `pagedmoe finetune`.

    The callbacks get each entry of the log, of steps and of evaluations. If one returns True, the run saves and stops.
    """
    given = Arguments("finetune", {"data": data, "output_dir": output_dir, **options})
    recipe, model = given.take(Recipe, lora=given.take(LoraSettings)), given.take(ModelOptions)
    data_options, run, scoring = given.take(DataOptions), given.take(RunOptions), given.take(Scoring)
    hosts = given.take(processes.ProcessOptions)
    given.refuse_others()
    if not run.output_dir:
        raise UserError("There is no folder for the run; give output_dir, such as 'runs/first'")
    if given.values.get("steps") == 0:
        raise UserError("steps=0 would train nothing; use at least 1, or epochs")
    processes.join(hosts)
    job = prepare(model, data_options, recipe, run, scoring=scoring)
    job.require_same()
    step = job.first_step if job.is_finished() else _train(job, on_step, on_eval)
    gc.collect()  # The next model needs the device's memory.
    best = run_folder.last_checkpoint(job.folder / run_folder.BEST) and f"{run.output_dir}/{run_folder.BEST}"
    return Run(output_dir=run.output_dir, step=step, steps=job.recipe.steps, best=best, log=read_log(job.folder))


def _train(job: TrainingJob, on_step: Callable | None, on_eval: Callable | None) -> int:
    from .trainer import Trainer  # Orbax and Optax take seconds, which a refusal need not wait for.

    stopping = threading.Event()
    with Trainer.open(job) as trainer:
        for entry in trainer.train(stopping.is_set):
            callback = on_eval if "eval_loss" in entry else on_step
            answer = callback and callback(dict(entry))
            if isinstance(answer, bool | np.bool_) and answer:  # Not the count that a file's `write` returns.
                stopping.set()
        return trainer.step


def evaluate(
    data: Data | None = None, adapter: Place | Sequence[Place] | Mapping[str, Place] | None = None, **options: Any
) -> list[Result]:
    """The figures of the base model, and then of each adapter. `options` are the flags of `pagedmoe eval`."""
    given = Arguments("evaluate", {"data": data, "adapter": adapter, **options})
    adapters, model, own = _by_name(given.pop("adapter", ())), given.take(ModelOptions), given.take(EvalOptions)
    data_options = given.take(DataOptions, max_length=DataOptions.max_length, packing=False)
    objective, scoring = given.take(Recipe, OBJECTIVE_OPTIONS).goal, given.take(Scoring)
    engine = given.take(EngineOptions, ENGINE_OPTIONS)
    given.refuse_others()
    choice = Choice(model, given.values.get("model") is not None, adapters)
    return Evaluation.prepare(own, choice, data_options, objective, scoring).run(engine)


def _by_name(adapters: Any) -> dict[str, str]:
    """Without a name of its own, an adapter has that of its path's last part."""
    if isinstance(adapters, Mapping):
        return {name: os.fspath(path) for name, path in adapters.items()}
    return named_adapters([os.fspath(path) for path in ([adapters] if isinstance(adapters, str) else adapters)])


def export(checkpoint: Place | None = None, output_dir: Place | None = None, **options: Any) -> str:
    """Writes a PEFT adapter or a whole model, and returns its folder. `options` are the flags of `pagedmoe export`."""
    given = Arguments("export", {"checkpoint": checkpoint, "output_dir": output_dir, **options})
    own = given.take(ExportOptions)
    given.refuse_others()
    run_export(own)
    return str(own.output_dir)
