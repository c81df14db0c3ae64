"""Measuring any OpenAI-compatible server, whose hardware and settings its user declares."""

import dataclasses
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...common.documents import validate
from ...common.errors import UserError
from ...common.progress import Progress, no_progress
from ...configs import config_names
from ...models.hf.config import Config
from ...models.hf.tokenizer import Tokenizer
from ...models.tuned.source import is_tuned_run, open_model_or_run
from ...models.weights.source import find_tokenizer
from ..platforms import Platform
from ..results import CONDITIONS, Conditions, Result
from ..workloads import Serving
from .client import Server, fetch_json
from .machine import today, versions
from .prompts import TAGS
from .sweep import Sweeper

_OF_THE_RESULT = ("engine", "device", "devices", "mesh", "backend")


@dataclasses.dataclass(frozen=True)
class Declared:
    """What the API does not tell."""

    model: str | None = None  # Whose tokenizer cuts the prompts. None takes the server's word.
    served_model_name: str | None = None  # None takes the server's first.
    platform: Platform | None = None
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tokenizer: str | None = None  # In place of the model's.


def measure_server(
    workloads: Sequence[Serving], server: Server, declared: Declared, progress: Progress = no_progress
) -> Iterator[Result]:
    settings, platform = dict(declared.settings), declared.platform
    stated = {name: settings.pop(name) for name in CONDITIONS["serve"] if name in settings}
    conditions = validate(Conditions, stated, "--declare")
    entry = _served_model(server, declared)
    model = declared.model or str(entry.get("root") or entry["id"])
    fields: dict[str, Any] = {"engine": str(entry.get("owned_by") or "unknown")}
    if platform:
        fields |= {"platform": platform.name, "device": platform.description or None, "devices": platform.devices}
    fields |= {name: settings.pop(name) for name in _OF_THE_RESULT if name in settings}
    if not str(fields.get("devices", 1)).isdecimal() or int(fields.get("devices", 1)) < 1:
        raise UserError(f"--declare has devices={fields['devices']}; give a whole number above 0")
    known = {f"client {name}": version for name, version in versions().items() if name in ("python", "pagedmoe")}
    if isinstance(told := fetch_json(server, "/version"), dict) and told.get("version"):  # vLLM's route.
        known[fields["engine"]] = str(told["version"])
    first_tag = secrets.randbelow(TAGS)  # The server may have cached the prompts of an earlier run.
    settings |= {"base_url": server.url, "endpoint": server.endpoint, "served_model_name": entry["id"]}
    sweeper = Sweeper(server, entry["id"], _tokenizer(model, declared), first_tag)
    notes = ["The hardware and the settings are as the server's user declared them."]
    if parent := entry.get("parent"):
        notes.append(f"The requests went to the adapter {entry['id']}; --served_model_name={parent} leaves it out.")
    if missing := conditions.unknown("serve"):
        notes.append(f"Not declared: {', '.join(missing)}. `compare` gives no ratio until --declare sets them.")
    for workload in workloads:
        sweep = sweeper.run(workload, progress)
        yield Result(
            kind="measured",
            date=today(),
            model=model,
            versions=known,
            conditions=conditions,
            settings=settings | {"first_prompt_tag": first_tag},
            workload=workload,
            **fields,
            **vars(dataclasses.replace(sweep, notes=(*notes, *sweep.notes))),
        )


def _served_model(server: Server, declared: Declared) -> dict[str, Any]:
    listing = fetch_json(server, "/v1/models")
    entries = listing.get("data") if isinstance(listing, dict) else None
    entries = [one for one in entries if isinstance(one, dict) and "id" in one] if isinstance(entries, list) else []
    by_name = {str(entry["id"]): entry for entry in entries}
    if name := declared.served_model_name:
        if by_name and name not in by_name:
            raise UserError(f"{server.url} has no model {name!r}; give --served_model_name one of {', '.join(by_name)}")
        return by_name.get(name, {"id": name})
    if not entries:
        raise UserError(f"{server.url}/v1/models lists no model; correct --base_url, or give --served_model_name")
    return by_name.get(declared.model or "", entries[0])


def _tokenizer(model: str, declared: Declared) -> Tokenizer:
    """The model may be of a family, or in a format, that we cannot run."""
    try:
        if (name := declared.tokenizer or model) in config_names("models"):
            return Tokenizer.of_bytes()
        if os.path.isdir(name) and is_tuned_run(name):
            return open_model_or_run(name).tokenizer
        return Tokenizer.read(folder := find_tokenizer(name)[1], Config.read(folder / "config.json", optional=True))
    except UserError as error:
        if declared.tokenizer:
            raise
        raise UserError(
            f"The server's model is {model}, whose tokenizer is needed to cut prompts to length; give its hub id or "
            f"folder with --tokenizer ({error})"
        ) from error
