"""`pagedmoe finetune`: LoRA, or all the weights a block at a time, on a data file. The same command resumes."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from absl import flags
from tqdm import tqdm

from ..common.errors import UserError
from ..models.loading.options import ModelOptions
from ..models.lora import run_folder
from ..models.parallel import processes
from ..train.data import DataOptions, preview
from ..train.evaluation.scoring import Scoring
from ..train.evaluation.tally import SHARES
from ..train.job import TrainingJob, prepare
from ..train.methods import method_of
from ..train.settings import LoraSettings, Recipe, RunOptions
from .job import join_job
from .memory_table import format_names, mesh_lines
from .options import define_options, read_options
from .parsing import command_flags
from .progress import ProgressBars
from .terminal import plain

if TYPE_CHECKING:
    from ..train.trainer import Trainer

FLAGS = command_flags()
define_options(FLAGS, DataOptions, LoraSettings, Recipe, RunOptions, Scoring, ModelOptions, processes.ProcessOptions)
flags.DEFINE_bool("dry_run", False, "Show an example with its loss mask, and counts. Train nothing.", flag_values=FLAGS)


def main() -> int:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs the traceback of each error that it raises.
    join_job(FLAGS)
    job = job_from_flags()
    job.require_same()
    if FLAGS.dry_run:
        print(preview(job.examples, job.tokenizer, job.data_options), *_overview(job)[1:], sep="\n")
        return 0
    if job.is_finished():
        flag = "--steps" if job.first_step >= job.recipe.steps else "--stop_after"
        print(f"{job.options.output_dir} is already at step {job.first_step}. Raise {flag} to train it further.")
        return 0
    return _train(job)


def job_from_flags() -> TrainingJob:
    if not FLAGS.data:
        raise UserError("There is no data; add --data=FILE, such as examples/chat.jsonl")
    if not FLAGS.output_dir and not FLAGS.dry_run:
        raise UserError("There is no folder for the run; add --output_dir=runs/NAME")
    recipe = recipe_from_flags()
    options = read_options(FLAGS, RunOptions, output_dir="" if FLAGS.dry_run else FLAGS.output_dir)
    model, data = read_options(FLAGS, ModelOptions), read_options(FLAGS, DataOptions)
    with tqdm(desc="Reading data", unit=" rows", leave=False, disable=None, delay=1) as bar:
        return prepare(model, data, recipe, options, bar.update, ProgressBars(), scoring=read_options(FLAGS, Scoring))


def recipe_from_flags() -> Recipe:
    if FLAGS["steps"].present and FLAGS.steps < 1:
        raise UserError(f"--steps={FLAGS.steps} would train nothing; use at least 1, or --epochs")
    return read_options(FLAGS, Recipe, lora=read_options(FLAGS, LoraSettings))


def _overview(job: TrainingJob) -> list[str]:
    recipe, architecture, exam = job.recipe, job.source.architecture, job.exam
    return [
        f"data      {job.examples.summary}",
        *([f"eval      {exam.examples.summary}; {len(exam.questions):,} rows are answered"] if exam else []),
        method_of(recipe, architecture).summary(),
        f"steps     {recipe.steps:,} of {recipe.batch_size} x {job.data_options.max_length:,} tokens, "
        f"{recipe.steps * recipe.batch_size / len(job.examples.sequences):.3g} epochs",
    ]


def _train(job: TrainingJob) -> int:
    from ..train.trainer import Trainer  # Orbax and Optax take seconds, which a refusal need not wait for.

    where, flag = job.options.output_dir, "--model" if job.recipe.tunes_weights else "--adapter"
    with Trainer.open(job, ProgressBars()) as trainer, _caught_signals() as caught:
        if not processes.is_first():
            for _ in trainer.train(lambda: bool(caught)):
                pass
            return _status(trainer, caught)
        model, ranks, size = trainer.model, trainer.model.mesh.ranks, job.recipe.batch_size
        lines = [*_overview(job), f"back end  {model.backend}", *mesh_lines(model), f"memory    {model.plan}"]
        lines.append(f"formats   {format_names(model.deployment)}")
        if stored := model.deployment.format.name:
            lines.append(f"experts   {stored}")
        if size % ranks:
            lines.append(
                f"idle      the {ranks} ranks do not share {size} sequences evenly; "
                f"--batch_size={job.recipe.rank_rows(ranks) * ranks} would take as long"
            )
        if job.saved:
            before = job.saved.settings["steps"]
            change = f"; the schedule now spans {job.recipe.steps:,} steps, not {before:,}"
            lines.append(f"resuming  from step {job.first_step}{change * (before != job.recipe.steps)}")
        print(*lines, sep="\n", file=sys.stderr)
        figures = _follow(trainer, caught)
    if trainer.step < job.recipe.steps:
        saved = f"saved in {where}" if trainer.saved_step else "with nothing to save"
        again = "again" if trainer.step < job.last_step else "without --stop_after"
        print(f"Stopped at step {trainer.step} of {job.recipe.steps}, {saved}. Run the command {again} to go on.")
    else:
        print(f"Trained to step {trainer.step}: {figures}.")
        same_weights = "".join(f" {name}={value}" for name, value in job.formats.flags.items() if value)
        same_weights += " --dtype=float32" * (job.recipe.tunes_weights and job.model_options.dtype == "float32")
        exports = not (job.recipe.tunes_weights and job.source.is_gguf)
        to_export = f", or --checkpoint={where} to export" * exports
        print(f"Give {flag}={where}{same_weights} to generate or serve{to_export}.")
    if best := trainer.best and trainer.best.record:
        print(f"The best by {job.best_by} is step {best.step}: {_listed(best.evaluation or {})}.")
        print(f"Give {flag}={where}/{run_folder.BEST} to use it, or --best to export it.")
    return _status(trainer, caught)


def _status(trainer: "Trainer", caught: list[int]) -> int:
    """All processes end with the signal that stopped any of them."""
    anywhere = [number for its in processes.gather(caught) for number in its]
    return 128 + anywhere[0] if anywhere and trainer.step < trainer.job.last_step else 0


def _follow(trainer: "Trainer", caught: list[int]) -> str:
    """Trains, with a bar on a terminal and a line for each step elsewhere. Returns the last figures."""
    job, figures, tokens, seconds = trainer.job, {}, 0, 0.0
    layout = "step {n}/{total} |{bar:20}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=job.last_step, initial=trainer.step, bar_format=layout, disable=None) as bar:
        for entry in trainer.train(lambda: bool(caught)):
            if "eval_loss" in entry:
                own = {name.removeprefix("eval_"): x for name, x in entry.items() if name.startswith("eval_")}
                samples = [_sample(**sample) for sample in own.pop("samples", ())]
                figures["eval"] = f"evaluation {_listed(own)}"
                tqdm.write("\n".join([f"step {trainer.step}/{job.last_step}, {figures['eval']}", *samples]), sys.stderr)
                continue
            tokens, seconds = tokens + entry["tokens"], seconds + entry["tokens"] / entry["tokens_per_s"]
            own = {name: entry[name] for name in job.recipe.goal.names}
            figures["train"] = f"{_listed(own)}, {tokens / seconds:,.0f} tokens/s"
            bar.set_postfix_str(figures["train"], refresh=False)
            bar.update()
            if bar.disable:
                left = tqdm.format_interval(seconds / (trainer.step - job.first_step) * (job.last_step - trainer.step))
                print(f"step {trainer.step}/{job.last_step}, {figures['train']}, {left} left", file=sys.stderr)
    return "; ".join(filter(None, [figures.get("eval"), figures.get("train")])) + " (measured)"


def _listed(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:{'.1%' if name in SHARES else '.4f'}}" for name, value in figures.items())


def _sample(prompt: str, expected: str, answer: str) -> str:
    """On one line. A prompt's end says most."""
    prompt, expected, answer = (" ".join(text.split()) for text in (prompt, expected, answer))
    return plain(f"  ...{prompt[-60:]} -> {answer[:80]!r}" + f", expected {expected[:80]!r}" * (answer != expected))


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Lists SIGTERM and Ctrl-C instead of stopping. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        if caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        caught.append(number)

    handlers = {number: signal.signal(number, catch) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
