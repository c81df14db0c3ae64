"""What `plan` is asked, by flags or in Python, and its answer."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common.documents import read_yaml, validate
from ..common.errors import UserError
from ..common.options import Group, declared
from ..common.places import local_path
from ..common.progress import Progress, no_progress
from ..configs import config_names
from ..models.loading.options import ModelOptions
from ..models.weights.source import ModelSource
from ..serve.memory.limits import EngineOptions
from ..train.arguments import Arguments
from .planner import Calibration, Option, Prediction, Settings, calibrate, predict, size
from .planner.commands import with_flags
from .planner.engines import OURS, program_named
from .planner.fixes import fixes, speed_fixes
from .planner.prediction import FORMAT, VERSION
from .planner.settings import DEFAULT_FLAGS
from .planner.sizing import option_of
from .platforms import NotOffered, Platform, read_platform
from .recipes import TRAINING_FLAGS, Document, Job, is_recipe, job_of, read_document
from .results import Result, read_result
from .workloads import Finetuning, Load, Serving, Workload

ENGINE_FLAGS = [field.name for field, _ in declared(EngineOptions) if field.name != "routing_trace"]
_PLAN = Group("Plan")
_PLATFORMS, _WORKLOADS = (", ".join(config_names(folder)) for folder in ("platforms", "workloads"))

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PlanOptions:
    platform: tuple[str, ...] | None = _PLAN.option(
        None, f"A YAML file, or {_PLATFORMS}. Several, or all, are ranked by cost."
    )
    workload: str = _PLAN.option("chat", f"A YAML file, a recipe, or {_WORKLOADS}.")
    price_per_hour: str | float | None = _PLAN.option(None, "The machine's, in US dollars. Default: the platform's.")
    trace: str | None = _PLAN.option(None, "A file that --routing_trace wrote, to narrow the range.")
    results: tuple[str, ...] = _PLAN.option((), "Files or folders that `bench --output` wrote, to calibrate on.")
    compile: bool = _PLAN.option(False, "Also read the memory from the platform's compiler.")
    steady: bool = _PLAN.option(True, "A rate goes on without end. Off, it ends as in `bench`.")


class OnePlatform(NamedTuple):
    model: str
    settings: Settings
    prediction: Prediction
    fixes: Sequence[str]
    option: Option | None
    lora: Prediction | None = None  # Of the same steps, if the workload tunes blocks.

    def to_dict(self) -> dict[str, Any]:
        options = [self.option.to_dict()] if self.option and self.option.why_not is None else []
        answer = {"model": self.model, **self.prediction.to_dict(), "fixes": self.fixes, "options": options}
        return answer | ({"lora": self.lora.to_dict()} if self.lora else {})


class Ranking(NamedTuple):
    model: str
    settings: Settings
    workload: Workload
    options: Sequence[Option]

    def to_dict(self) -> dict[str, Any]:
        answer = {"format": FORMAT, "version": VERSION, "kind": "predicted", "model": self.model}
        answer |= {"engine": self.settings.program.name, "workload": self.workload.model_dump(mode="json")}
        answer["options"] = [option.to_dict() for option in self.options if option.why_not is None]
        answer["left_out"] = [{"platform": x.platform.name, "why_not": x.why_not} for x in self.options if x.why_not]
        return answer


def recipe_in(config: str) -> Document | None:
    """None if the file holds `plan`'s own flags, or cannot be read. Reading it as flags then says what is wrong."""
    try:
        values = read_yaml(Path(config)) if Path(config).is_file() else {}
    except UserError:
        return None
    return Document(values, Path(config)) if is_recipe(values) else None


class Question:
    """`given` has the flags that the user set. A `recipe` is the workload."""

    def __init__(self, given: Mapping[str, Any], recipe: Document | None = None) -> None:
        arguments = Arguments("plan", given)
        given, self._options = dict(arguments.values), arguments.take(PlanOptions)
        if recipe and "workload" in given:
            raise UserError(f"--config={recipe.path} is a recipe, and so the workload; leave out --workload")
        self._names = _platform_names(self._options.platform or ())
        self._load = validate(Load, {name: arguments.pop(name) for name in Load.model_fields}, "the flags")
        self._provider, program = arguments.pop("provider"), program_named(arguments.pop("engine") or OURS)
        engine = arguments.take(EngineOptions, ENGINE_FLAGS)
        arguments.take(ModelOptions)
        arguments.refuse_others(but=TRAINING_FLAGS)
        if not recipe and "workload" not in given and given.keys() & TRAINING_FLAGS:
            recipe = Document({}, Path("finetune"))
        self.job: Job = job_of(recipe or read_document(self._options.workload), given)
        self.workload = self._loaded(given)
        given = {**self.job.model_flags, **given}
        self._settings = Settings(
            Arguments("plan", given).take(ModelOptions),
            engine,
            trace=self._options.trace,
            compile=self._options.compile,
            program=program,
            steady=self._options.steady,
            given=tuple(name for name in DEFAULT_FLAGS if name in given),
        )

    def answer(self, progress: Progress = no_progress) -> OnePlatform | Ranking:
        if self.job.note:
            _log.warning("%s", self.job.note)
        return self._rank(progress) if self._names[1:] else self._predict()

    def _loaded(self, given: Mapping[str, Any]) -> Workload:
        workload, load = self.job.workload, self._load
        if isinstance(workload, Serving):
            return load.on(workload) if "workload" in given else load.alone()
        if others := sorted([*load.given, *given.keys() & ENGINE_FLAGS]):
            raise UserError(f"--{others[0]} does not apply to fine-tuning; leave it out")
        return workload

    def _platform(self, name: str) -> Platform:
        overrides = {"price_per_hour": self._options.price_per_hour, "provider": self._provider}
        return read_platform(name, {key: value for key, value in overrides.items() if value is not None})

    def _with_data_flags(self, option: Option) -> Option:
        if not (option.command and self._settings.program.is_ours):
            return option
        return dataclasses.replace(option, command=with_flags(option.command, self.job.data_flags))

    def _predict(self) -> OnePlatform:
        platform, source, workload = self._platform(self._names[0]), self._settings.model.open(), self.workload
        sized = (self._load.request_rate is not None and self._options.steady) or isinstance(workload, Finetuning)
        settings = dataclasses.replace(self._settings, tuned=sized)
        calibration = self._calibrations([platform], source).get(platform.name)
        prediction = predict(source, platform, workload, settings, calibration)
        if prediction.fits:
            offered = speed_fixes(source, prediction, settings)
        else:
            offered = fixes(settings.architecture(source, workload), platform, workload, settings)
        option = self._with_data_flags(option_of(prediction, settings)) if sized else None
        lora = None
        if isinstance(workload, Finetuning) and workload.recipe().tunes_weights:
            usual = {name: Finetuning.model_fields[name].default for name in ("tune", "block_layers", "block_steps")}
            lora = predict(source, platform, workload.model_copy(update=usual), settings, calibration)
        return OnePlatform(source.name, settings, prediction, offered, option, lora)

    def _rank(self, progress: Progress) -> Ranking:
        workload, settings = self.workload, self._settings
        for name in ("price_per_hour", "compile"):
            if getattr(self._options, name):
                raise UserError(f"--{name} is for one platform, but --platform has {len(self._names)}; leave it out")
        if isinstance(workload, Serving):
            if not (rates := [rate for rate in workload.request_rates if rate < math.inf]):
                raise UserError(f"{workload.name} has no rate to size machines for; add --request_rate")
            workload = workload.model_copy(update={"request_rates": (rates[-1],)})
        platforms, unoffered = [], []
        for name in self._names:
            try:
                platforms.append(self._platform(name))
            except NotOffered as error:
                unoffered.append(Option(read_platform(name), str(error)))
        if not platforms:
            raise UserError(str(unoffered[0].why_not))
        source = settings.model.open()
        options = size(source, platforms, workload, settings, self._calibrations(platforms, source), progress)
        return Ranking(source.name, settings, workload, [*map(self._with_data_flags, options), *unoffered])

    def _calibrations(self, platforms: Sequence[Platform], source: ModelSource) -> dict[str, Calibration]:
        """By name, of the platforms that --results has a result of."""
        if not self._options.results:
            return {}
        paths = [local_path(name, "--results") for name in self._options.results]
        files = [file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])]
        results: list[Result] = [read_result(file) for file in files]
        tried = {one.name: calibrate(results, one, {source.name: source}, self._settings.program) for one in platforms}
        if not (found := {name: calibration for name, calibration in tried.items() if calibration.rows}):
            why = next((reason for one in tried.values() for reason in one.left_out), "it holds no JSON file")
            names = " or ".join(tried)
            raise UserError(f"Nothing in --results calibrates {names} ({why}); run `bench` on that platform")
        for reason in dict.fromkeys(reason for one in found.values() for reason in one.left_out):
            _log.info("Left out of the calibration: %s", "".join(x if x.isprintable() else "\ufffd" for x in reason))
        return found


def _platform_names(given: Sequence[str]) -> list[str]:
    if not any(given):
        raise UserError(f"There is no platform; add --platform with all, a YAML file or {_PLATFORMS}")
    if Path(whole := ",".join(given)).is_file():
        return [whole]
    provided = [name for name in config_names("platforms") if name != "cpu"]
    return list(dict.fromkeys(x for name in given if name for x in (provided if name.lower() == "all" else [name])))
