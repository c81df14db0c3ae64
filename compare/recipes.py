"""A fine-tuning recipe, which is a file of `finetune`'s flags, as a workload. Its data gives the steps."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..common.documents import find_document, read_yaml
from ..common.errors import UserError
from ..configs import config_names, read_config
from ..models.loading.options import ModelOptions
from ..models.weights.source import open_model
from ..train.arguments import Arguments
from ..train.data import DataOptions
from ..train.evaluation.scoring import Scoring
from ..train.job import prepare
from ..train.settings import LoraSettings, Recipe, RunOptions
from .workloads import Finetuning, Serving, Workload, workload_from

ASSUMED_STEPS = 1000
TRAINING_OPTIONS = DataOptions, LoraSettings, Recipe
DATA_OPTIONS = "data", "eval_fraction"  # Of `RunOptions`.


def _fields(*classes: type) -> set[str]:
    return {field.name for one in classes for field in dataclasses.fields(one)}


TRAINING_FLAGS = _fields(*TRAINING_OPTIONS) - {"lora"} | set(DATA_OPTIONS)
_MODEL_FLAGS, _WORKLOAD_KEYS = _fields(ModelOptions), Finetuning.model_fields.keys() | Serving.model_fields.keys()
_ONLY_IN_RECIPES = (_MODEL_FLAGS | TRAINING_FLAGS | _fields(RunOptions, Scoring)) - _WORKLOAD_KEYS


class Document(NamedTuple):
    """A workload or a recipe, as it is written."""

    values: Mapping[str, Any]
    path: Path


class Job(NamedTuple):
    workload: Workload
    model_flags: Mapping[str, Any]  # As they are written.
    note: str | None = None
    data: str | None = None  # Its summary, if it was read.
    data_flags: Mapping[str, Any] = {}  # Those that the run needs, and that a workload cannot hold.


def is_recipe(values: Mapping[str, Any]) -> bool:
    """A file of `plan`'s own flags names a platform or a workload, or has no key of training."""
    trains = values.keys() & (_fields(LoraSettings, Recipe) | {"data"}) - {"seed"}
    return bool(trains) and values.keys().isdisjoint(("platform", "workload"))


def read_document(name: str) -> Document:
    """`name` is a workload or a recipe, as a file or by its provided name."""
    provided = Path(name).name.removesuffix(".yaml") in config_names("recipes")
    path = find_document("recipes" if provided else "workloads", name)
    return Document(read_yaml(path), path)


def job_of(document: Document, given: Mapping[str, Any]) -> Job:
    """Of the `given` flags, those of training and of the model take the place of the document's."""
    path, flags = document.path, {name: given[name] for name in given.keys() & TRAINING_FLAGS}
    values = {key: x for key, x in document.values.items() if x is not None} | {"name": document.values.get("name")}
    values["name"] = values["name"] or path.stem
    if not (document.values == {} or (is_recipe(values) and values.keys() & _ONLY_IN_RECIPES)):
        workload = workload_from(dict(document.values) | {"name": values["name"]}, path, path.parent)
        if not flags:
            return Job(workload, {})
        if isinstance(workload, Serving):
            raise UserError(f"--{min(flags)} is for fine-tuning, but {workload.name} is a serving workload")
        values = workload.model_dump(exclude_none=True)
    if values.get("kind") == "serve":
        raise UserError(f"{path} has kind: serve, and also the keys of a fine-tuning recipe; keep one kind")
    if "epochs" in flags:
        values.pop("steps", None)
    values, job = {"max_length": DataOptions.max_length} | values | flags, {}
    if "data" in values:
        try:
            values, job = _with_data(values, given)
        except UserError as error:
            if "data" in flags:
                raise
            job["note"] = f"The recipe's data was not read ({error})."  # It may be only on the machine that is planned.
            values["data"] = next(iter(data), None) if isinstance(data := values["data"], list) else data
    if not values.get("steps"):
        values["steps"] = ASSUMED_STEPS
        note = f"The recipe leaves its steps to the data, so the hours and the cost are for {ASSUMED_STEPS:,} steps."
        job["note"] = f"{job['note']} {note}" if job else f"{note} Add --data for the real ones."
    for model in config_names("recipes"):  # Its description is provided, so nothing need be downloaded.
        if values.get("model") == read_config("recipes", model)["model"] and not values.get("revision"):
            values["model"] = model
    own = {key: value for key, value in values.items() if key not in _ONLY_IN_RECIPES}
    return Job(workload_from(own, path, Path()), {key: values[key] for key in values.keys() & _MODEL_FLAGS}, **job)


def _with_data(values: dict[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`values` with the steps and lengths that `finetune` would find, and the fields of a `Job` that tell of them."""
    arguments = Arguments("plan", values | {name: given[name] for name in given.keys() & _MODEL_FLAGS})
    model, options = arguments.take(ModelOptions, ("model", "revision", "tokenizer")), arguments.take(DataOptions)
    recipe, run = arguments.take(Recipe, lora=arguments.take(LoraSettings)), arguments.take(RunOptions, DATA_OPTIONS)
    if (source := model.open()).tokenizer_folder is None:  # A description.
        if model.model not in config_names("recipes"):
            raise UserError(f"{model.model} has no tokenizer to count the data with; add --tokenizer")
        source = open_model(model.model, tokenizer=read_config("recipes", model.model)["model"])
    job = prepare(model, options, recipe, run, source=source)
    examples, steps, pinned = job.examples, job.recipe.steps, job.settings()["data"]
    found = {"steps": steps, "data": pinned[0], "mean_length": max(round(examples.tokens / len(examples.sequences)), 4)}
    flags = {name: x for name, x in dataclasses.asdict(options).items() if x != getattr(DataOptions, name)}
    flags = {name: x for name, x in flags.items() if name not in _WORKLOAD_KEYS} | {"data": pinned[1:]}
    flags |= {name: values[name] for name in ("eval_fraction", "dpo_beta", "router_loss") if values.get(name)}
    summary = f"{examples.summary}; {steps * recipe.batch_size / len(examples.sequences):.3g} epochs"
    return values | found, {"data": summary, "data_flags": flags}
