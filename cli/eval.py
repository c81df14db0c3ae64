"""`pagedmoe eval`: the base model and adapters on held-out rows, side by side."""

import json
import sys
from collections.abc import Sequence

from absl import flags
from tqdm import tqdm

from ..common.errors import UserError
from ..models.loading.choice import Choice, named_adapters
from ..models.loading.options import ModelOptions
from ..models.parallel import processes
from ..serve.engine import Engine
from ..serve.memory.limits import EngineOptions
from ..train.data import DataOptions
from ..train.evaluation.scoring import Scoring
from ..train.evaluation.side_by_side import BASE, ENGINE_OPTIONS, OBJECTIVE_OPTIONS, EvalOptions, Evaluation, Result
from ..train.evaluation.tally import SHARES
from ..train.settings import Recipe
from .job import join_job
from .options import define_options, read_options
from .parsing import command_flags
from .progress import ProgressBars
from .terminal import plain, print_table

FLAGS = command_flags()
define_options(FLAGS, EvalOptions, Scoring, ModelOptions, processes.ProcessOptions)
define_options(FLAGS, DataOptions, without=["max_length", "packing"])
define_options(FLAGS, Recipe, EngineOptions, only=OBJECTIVE_OPTIONS + ENGINE_OPTIONS)
flags.DEFINE_multi_string("adapter", [], "A run, RUN/best or a PEFT adapter, or NAME=PATH.", flag_values=FLAGS)
flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=FLAGS)


def main() -> None:
    if not FLAGS.data:
        raise UserError("There is no data; add --data=FILE, such as a run's held_out.jsonl")
    join_job(FLAGS)
    choice = Choice(read_options(FLAGS, ModelOptions), FLAGS["model"].present > 0, named_adapters(FLAGS.adapter))
    options = read_options(FLAGS, EvalOptions)
    data_options = read_options(FLAGS, DataOptions, max_length=DataOptions.max_length)
    objective, scoring = read_options(FLAGS, Recipe).goal, read_options(FLAGS, Scoring)
    with tqdm(desc="Reading data", unit=" rows", leave=False, disable=None, delay=1) as bar:
        evaluation = Evaluation.prepare(options, choice, data_options, objective, scoring, bar.update)
    exam = evaluation.exams[BASE]

    def announce(engine: Engine) -> None:
        print(plain(f"data      {exam.examples.summary}\nback end  {engine.model.backend}"), file=sys.stderr)

    results = evaluation.run(read_options(FLAGS, EngineOptions), ProgressBars(), announce)
    if not processes.is_first():
        return
    if FLAGS.json:
        about = {"kind": "measured", "model": evaluation.source.name, "rows": len(exam.examples.lengths)}
        print(json.dumps({"results": [result.to_dict() for result in results], **about}))
        return
    _show(results, exam.main_figure)
    print(f"Brackets hold 95% intervals. {len(exam.questions):,} of {len(exam.examples.lengths):,} rows were answered.")
    for result in results:
        if cut := result.to_dict()["cut"]:
            print(plain(f"{cut:,} answers of {result.name} were cut at --max_tokens={exam.max_tokens}."))
    if exam.questions:
        print(plain(f"The answers are in {options.output}." if options.output else "--output=FILE keeps the answers."))


def _show(results: Sequence[Result], main_figure: str) -> None:
    rows = [
        [name, *(_cell(name, result.figures.get(name), result.intervals.get(name)) for result in results)]
        for name in results[0].figures
    ]
    if results[1:]:
        changes = [(x.changes.get(main_figure), x.change_intervals.get(main_figure)) for x in results]
        rows.append([f"change in {main_figure}", *(_cell(main_figure, *change, sign="+") for change in changes)])
    print_table(["measured", *(result.name for result in results)], rows)
    print()


def _cell(name: str, value: float | None, ends: tuple[float, float] | None, sign: str = "") -> str:
    form = f"{sign}.1%" if name in SHARES else f"{sign}.3f"
    return "" if value is None else f"{value:{form}}" + (f" ({ends[0]:{form}} to {ends[1]:{form}})" if ends else "")
