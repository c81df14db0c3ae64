"""`eval`: the base model and adapters on the same rows, through one engine. A run of blocks has its own."""

import contextlib
import dataclasses
import functools
import gc
import json
import logging
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import UserError
from ...common.options import DATA
from ...common.places import expanded, is_url
from ...common.progress import Progress, no_progress
from ...common.sizes import ceil_power_of_two
from ...common.storage import explained
from ...models.hf.adapter_chat import AdapterChat
from ...models.loading.choice import Choice, adapter_tokenizer
from ...models.lora import run_folder
from ...models.lora.files import adapter_base_model, other_tuning, run_record
from ...models.parallel import processes
from ...models.weights.source import ModelSource
from ...serve.engine import Engine
from ...serve.memory.limits import EngineOptions
from ...serve.request import SamplingParams
from ..data import Data, DataOptions, Purpose, Reading, open_sources
from ..data.batching import fill
from ..objectives import Objective
from .exam import Answer, Exam, complete
from .scoring import ANSWERS, Scoring
from .tally import Tally

BASE = "base"
USUAL_LENGTH = 8192
OBJECTIVE_OPTIONS = ("objective", "dpo_beta")
ENGINE_OPTIONS = ("max_num_seqs", "max_num_batched_tokens", "kv_dtype")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvalOptions:
    data: Data = DATA.option(  # noqa: RUF009 - it makes a field
        dataclasses.MISSING, "Held-out rows: a file, a pattern or a hub dataset, as for finetune.", repeated=True
    )
    max_length: int | None = DATA.option(None, f"Longer rows are cut, and not answered. Default: {USUAL_LENGTH:,}.")
    output: str | None = ANSWERS.option(None, "A JSON Lines file for the rows and every answer.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """One model's figures.

    Attributes:
      figures: By name, such as `loss` and `exact_match`.
      intervals: The 95% interval of each figure, or None where there are too few rows.
      changes: For an adapter, each figure minus the base model's. `change_intervals` are theirs.
      answers: For each row that was answered: the `row`, `expected`, `text`, `finish_reason` and `figures`.
    """

    name: str
    figures: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float] | None]
    changes: Mapping[str, float]
    change_intervals: Mapping[str, tuple[float, float] | None]
    answers: Sequence[Answer] = dataclasses.field(repr=False)

    @property
    def loss(self) -> float:
        return self.figures["loss"]

    @property
    def exact_match(self) -> float | None:
        return self.figures.get("exact_match")

    def to_dict(self) -> dict[str, Any]:
        """As `eval --json` prints it."""
        ranges = {name: dict(getattr(self, name)) for name in ("intervals", "changes", "change_intervals")}
        counts = {"answered": len(self.answers), "cut": sum(one.finish_reason == "length" for one in self.answers)}
        return {"name": self.name, "loss": self.loss, "exact_match": self.exact_match, **self.figures} | ranges | counts


class Evaluation(NamedTuple):
    """Everything but the weights, read and checked."""

    source: ModelSource
    choice: Choice
    tuned: Mapping[str, ModelSource]  # Its `runs`.
    owners: Mapping[str, str]  # For each of its `adapters`, the base model or the run that it is put on.
    exams: Mapping[str, Exam]  # By name, the base model's first. An adapter may have its own template.
    output: str | None

    @classmethod
    def prepare(
        cls,
        options: EvalOptions,
        choice: Choice,
        data_options: DataOptions,
        objective: Objective,
        scoring: Scoring,
        on_row: Callable[[], object] = lambda: None,
    ) -> "Evaluation":
        if BASE in (adapters := choice.paths):
            raise UserError(f"{BASE} is the name of the model itself; write --adapter=NAME={adapters[BASE]}")
        source, sources = choice.options.open(), open_sources(options.data, held_out=True)
        _check_output(options.output, [str(file) for one in sources for file in one.files.values()])
        sources = [x if x.values is None else dataclasses.replace(x, values=list(x.values)) for x in sources]
        positions = source.architecture.max_positions
        if (options.max_length or 0) > positions:
            raise UserError(f"--max_length={options.max_length} is more than this model takes; use at most {positions}")
        length = min(USUAL_LENGTH, positions) if options.max_length is None else options.max_length
        data_options = dataclasses.replace(data_options, max_length=length, packing=False)
        tuned = {name: _open_tuned(choice.only(name), source) for name in choice.runs}
        models = {BASE: source, **tuned}
        owners = {name: _owner(path, models, choice.names_model) for name, path in choice.adapters.items()}
        tokenizers = {name: own.tokenizer for name, own in tuned.items()}
        tokenizers |= {name: adapter_tokenizer(adapters[name], models[owner]) for name, owner in owners.items()}
        chats = {BASE: AdapterChat()} | {x: AdapterChat.between(source.tokenizer, tokenizers[x]) for x in adapters}
        exams: dict[str, Exam] = {}
        for name, chat in chats.items():
            if name != BASE:
                _warn_of_other_prompts(name, adapters[name], data_options)
            if same := next((other for other in exams if chats[other] == chat), None):
                exams[name] = exams[same]
                continue
            if objective.uses_reference and (chat.templates or chat.special_tokens):
                raise UserError(f"{name} has its own chat template, so the base model cannot be its reference")
            if exams and (pipes := [x.name for x in sources if Path(x.name).is_fifo()]):
                raise UserError(f"{name} has its own chat format, so {pipes[0]} is read twice; give a file, not a pipe")
            reading = Reading(chat.applied_to(source.tokenizer), data_options, on_row=on_row)
            examples = reading.cached(sources, Purpose(objective.sides, evaluated=True))
            exams[name] = Exam(examples, reading.tokenizer, objective, scoring, positions)
        return cls(source, choice, tuned, owners, exams, options.output)

    def run(
        self, sizes: EngineOptions, progress: Progress = no_progress, on_load: Callable[[Engine], object] = id
    ) -> list[Result]:
        """Of several processes, only the first gets results. `on_load` is given its first engine."""
        longest = max(max(exam.length, _longest(exam)) for exam in self.exams.values())
        # Rounding the length up lets similar data share compiled programs.
        length = min(ceil_power_of_two(longest), self.source.architecture.max_positions)
        sizes, scores = dataclasses.replace(sizes, max_model_len=length, memory_splits=1), _Scores(progress)
        for name, source in {BASE: self.source, **self.tuned}.items():
            adapters = {each: self.choice.paths[each] for each, owner in self.owners.items() if owner == name}
            engine = Engine.load(source, self.choice.options, sizes, progress, adapters)
            engine.executor.keeps_programs = True
            if processes.is_first():
                if name == BASE:
                    on_load(engine)
                for each in (name, *adapters):
                    scores.add(each, self.exams[each], engine, each if each in adapters else None)
                engine.executor.dismiss()
            else:
                engine.executor.follow()
            engine.close()
            del engine
            gc.collect()  # The next model needs the device's memory.
        results = [scores.results[name] for name in self.exams if name in scores.results]
        if self.output and results:
            _write_answers(self.output, results)
        return results


class _Scores:
    """Of one model after another. The first is the base model."""

    def __init__(self, progress: Progress) -> None:
        self.results: dict[str, Result] = {}
        self._progress, self._base, self._reference = progress, Tally(), None

    def add(self, name: str, exam: Exam, engine: Engine, adapter: str | None) -> None:
        def progress(stage: str, done: int, total: int) -> None:
            self._progress(f"{stage} ({name})", done, total)

        tally, losses = self._base if name == BASE else Tally(), _losses(engine, exam, adapter, progress)
        self._reference = self._reference or losses
        _add_losses(exam, tally, losses, self._reference if exam.objective.uses_reference else losses)
        answers = exam.answer(engine, adapter, tally, progress) if exam.questions else []
        changes = {} if name == BASE else tally.changes(self._base)
        self.results[name] = Result(
            name=name,
            figures=tally.means(),
            intervals=tally.intervals(),
            changes={figure: change for figure, (change, _) in changes.items()},
            change_intervals={figure: ends for figure, (_, ends) in changes.items()},
            answers=answers,
        )


def _open_tuned(choice: Choice, base: ModelSource) -> ModelSource:
    if (source := choice.open()).architecture != base.architecture:
        raise UserError(f"{source.name} was not tuned from a model like {base.name}; evaluate it by itself")
    source.open_checkpoint()  # A damaged run is refused before the base model is evaluated.
    return source


def _owner(path: str, models: Mapping[str, ModelSource], names_model: bool) -> str:
    """The one that an adapter was trained on, or else the base model if the user has named that."""
    base, model = (record.base, record.model) if (record := run_record(path)) else (adapter_base_model(path), None)
    found = next((name for name, source in models.items() if not other_tuning(path, base, model, source)), None)
    if found is None and not names_model:
        raise UserError(f"{path} was trained on none of the models in this command; evaluate it by itself")
    return found or BASE


def _warn_of_other_prompts(name: str, path: str, options: DataOptions) -> None:
    trained = record.settings if (record := run_record(path)) else {}
    for flag in ("system_prompt", "raw", "chat_template_kwargs", "context_columns"):
        if flag in trained and trained[flag] != getattr(options, flag):
            _log.warning("%s was trained with --%s=%s, so it saw other prompts than these", name, flag, trained[flag])


def _longest(exam: Exam) -> int:
    return int(np.diff(exam.examples.index.spans).max())


def _losses(engine: Engine, exam: Exam, adapter: str | None, progress: Progress) -> list[np.ndarray]:
    """For each example, that of each of its tokens but the first."""
    prompts = [item.ids.tolist() for item in exam.examples.items]
    params = [SamplingParams(max_tokens=0, prompt_logprobs=0)] * len(prompts)
    scored = complete(engine, prompts, params, adapter, functools.partial(progress, "Scoring"))
    return [np.array([-token.logprob for token in one.prompt_tokens or ()], np.float32) for one in scored]


def _add_losses(exam: Exam, tally: Tally, *models: Sequence[np.ndarray]) -> None:
    """Lays out the losses of a model and its reference as those of a training batch."""
    shape = 1, exam.objective.sides * _longest(exam)
    for number, members in enumerate(exam.examples.sequences):
        batch = fill(exam.examples, shape, [number])
        rows = [np.concatenate([np.append(losses[item], np.float32(0)) for item in members]) for losses in models]
        own, reference = (np.pad(row, (0, shape[1] - len(row))) * batch.weights for row in rows)
        exam.add_losses(tally, own, reference, batch)


def _check_output(output: str | None, inputs: Sequence[str]) -> None:
    """Before the work. A machine in the cloud may often read a bucket but not write to it."""
    if output and is_url(output):
        probe = run_folder.run_path(output).parent / f".{uuid.uuid4().hex}"
        with _writing(output):
            probe.write_bytes(b"")
        with contextlib.suppress(OSError):
            probe.unlink()
    elif output:
        path = expanded(output)
        if path.is_dir() or path.resolve() in [Path(name).resolve() for name in inputs]:
            raise UserError(f"--output={output} is a folder, or the data itself; give a new file")
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UserError(
                f"Cannot write --output={output} in {folder}; give a file in a folder that you may write to"
            )


def _write_answers(output: str, results: Sequence[Result]) -> None:
    lines = (
        {"name": result.name, "row": one.row, "expected": one.expected, "answer": one.text}
        | {"finish_reason": one.finish_reason, **one.figures}
        for result in results
        for one in result.answers
    )
    content = "".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines).encode(errors="backslashreplace")
    with _writing(output):
        run_folder.write_file(run_folder.run_path(output), content)


def _writing(output: str) -> contextlib.AbstractContextManager[None]:
    return explained(f"Cannot write --output={output}", "check the free space and your access to it")
