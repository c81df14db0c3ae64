"""`pagedmoe plan`: whether a workload fits a platform, how fast it runs and what it costs, with no accelerator."""

import json

import jax
from absl import flags

from ..common.errors import UserError
from ..compare.question import ENGINE_FLAGS, OnePlatform, PlanOptions, Question, Ranking, recipe_in
from ..compare.recipes import DATA_OPTIONS, TRAINING_OPTIONS
from ..compare.workloads import Finetuning, Workload
from ..models.loading.options import ModelOptions
from ..models.machine.device import configure_jax
from ..serve.memory.limits import EngineOptions
from ..train.settings import RunOptions
from .load_flags import define_load_flags
from .options import define_options
from .parsing import TWICE, ConfigFlag
from .plan_tables import show_methods, show_options, show_prediction
from .progress import ProgressBars
from .terminal import plain

FLAGS = flags.FlagValues()
_CONFIG = ConfigFlag(FLAGS, "A YAML file of flag values, or a recipe of `finetune`. The command line wins.")
define_options(FLAGS, PlanOptions, ModelOptions)
define_options(FLAGS, EngineOptions, only=ENGINE_FLAGS)
define_load_flags(FLAGS)
define_options(FLAGS, RunOptions, only=DATA_OPTIONS)
define_options(FLAGS, *TRAINING_OPTIONS)
flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=FLAGS)


def main() -> None:
    if _CONFIG.present > 1:
        raise UserError(TWICE)
    recipe = recipe_in(_CONFIG.path) if _CONFIG.path else None
    if _CONFIG.path and not recipe:
        _CONFIG.apply(FLAGS)
    jax.config.update("jax_platforms", "cpu")  # An accelerator that is here may be in use, and is not needed.
    configure_jax()
    question = Question({name: FLAGS[name].value for name in FLAGS if FLAGS[name].present and name != "json"}, recipe)
    answer = question.answer(ProgressBars())
    if FLAGS.json:
        print(json.dumps(answer.to_dict()))
    elif isinstance(answer, Ranking):
        data = f"\n{question.job.data}" * bool(question.job.data)
        print(plain(f"{answer.model}{_with_engine(answer)}: {_work(answer.workload)}{data}\n"))
        show_options(answer.options, answer.workload)
    else:
        platform = answer.prediction.platform
        description = f" ({platform.description})" * bool(platform.description)
        print(plain(f"{question.workload.name}: {answer.model} on {platform.name}{description}{_with_engine(answer)}"))
        if question.job.data:
            print(plain(f"data      {question.job.data}"))
        show_prediction(answer.prediction, answer.settings, answer.fixes, answer.option)
        if answer.lora:
            show_methods({"blocks": answer.prediction, "LoRA": answer.lora})


def _work(workload: Workload) -> str:
    if isinstance(workload, Finetuning):
        return f"{workload.steps:,} steps of {workload.batch_size} sequences of {workload.max_length:,} tokens"
    work = f"{workload.request_rates[0]:g} requests a second, {workload.input_len:,} tokens in and "
    return work + f"{workload.output_len:,} out" + f", within {workload.goodput}" * bool(workload.goodput.limits)


def _with_engine(answer: OnePlatform | Ranking) -> str:
    return "" if answer.settings.program.is_ours else f" with {answer.settings.program.title}"
