"""Whether results may be set in a ratio: the same model and work, under the same conditions."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..results import CONDITIONS, Result
from ..workloads import Finetuning, Workload

_NAMES = {
    "kv_dtype": "KV type",
    "matmul_precision": "matmul precision",
    "prefix_caching": "prefix caching",
    "loss_mask": "loss mask",
}
# These change how well a figure is known, or how it is judged, but not the work.
_NOT_THE_WORK = {"name", "repeats", "measured_steps", "goodput"}
# What follows from a setting that the sides choose differently.
_FOLLOWS = {
    "model": ("model", "model shape", "weight formats"),
    "weight_dtype": ("weight formats",),
    "expert_dtype": ("weight formats",),
    "dtype": ("dtype", "KV type", "matmul precision"),
    "kv_dtype": ("KV type",),
    "prefix_caching": ("prefix caching", "prefix-cache hits"),
}
_TOKEN_TOLERANCE = 0.02
_CACHE_TOLERANCE = 0.05
_UNDECLARED = "not declared for"


def model_name(model: str) -> str:
    return os.path.basename(model.rstrip("/")).lower()


def same_work(one: Workload, other: Workload) -> bool:
    return _work(one) == _work(other)


def _work(workload: Workload) -> dict[str, Any]:
    """A file's folder differs from one machine to the next; results compare its content."""
    work = workload.model_dump(exclude=_NOT_THE_WORK)
    if isinstance(workload, Finetuning):
        work["learning_rate"] = workload.recipe().learning_rate
    return work | {key: os.path.basename(work[key]) for key in ("prompts", "data") if work.get(key)}


def on_purpose(settings: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """How the lines of `mismatches` begin that the sides' own `settings` explain."""
    differing = (name for name in _FOLLOWS if len({one.get(name) for one in settings}) > 1)
    return tuple(f"{fact}: " for name in differing for fact in _FOLLOWS[name])


def mismatches(results: Mapping[str, Result], meant: tuple[str, ...] = ()) -> list[str]:
    """Each way in which the results, which are by side, differ. A condition that one leaves unstated is one too."""
    if len(results) < 2:
        return []
    facts = {side: _facts(result) for side, result in results.items()}
    found = []
    for name in next(iter(facts.values())):
        stated = {side: its[name] for side, its in facts.items() if its.get(name) is not None}
        if len(set(stated.values())) > 1:
            found.append(_listed(name, stated))
    if any(line.startswith("model shape") for line in found) or all(its["model shape"] for its in facts.values()):
        found = [line for line in found if not line.startswith("model:")]  # Folders are named as their users like.
    if all(result.text_sha256 for result in results.values()):
        found = [line for line in found if not line.startswith(("workload's prompts", "workload's data"))]
    for side, result in results.items():
        if result.kind == "measured" and (unknown := result.conditions.unknown(result.workload.kind)):
            found.append(f"{', '.join(_NAMES.get(name, name) for name in unknown)}: {_UNDECLARED} {side}")
    return found + ([] if any(not is_meant(line, meant) for line in found) else _unequal_tokens(results))


def is_meant(line: str, meant: tuple[str, ...]) -> bool:
    return line.startswith(meant) and _UNDECLARED not in line


def _facts(result: Result) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "model": model_name(result.model),
        "model shape": result.resolved.get("model_shape"),
        "weights": "random" if result.settings.get("random_weights") else "real",
        "weight formats": _weight_formats(result),
    }
    facts |= {_NAMES.get(name, name): getattr(result.conditions, name) for name in CONDITIONS[result.workload.kind]}
    facts |= {f"workload's {name}": _shown(value) for name, value in _work(result.workload).items()}
    return facts | {"the text's digest": result.text_sha256}


def _weight_formats(result: Result) -> str:
    """Another server's are what its user declares as the two flags."""
    weights = result.settings.get("weight_dtype") or result.resolved.get("weight_formats")
    experts = result.settings.get("expert_dtype")
    return " with ".join(map(str, filter(None, [weights, experts and f"{experts} experts"]))) or "not quantised"


def _unequal_tokens(results: Mapping[str, Result]) -> list[str]:
    """A server may stop early, add a template, or find its prompts cached, though it was asked the same."""

    def shares(part: str, whole: str) -> dict[str, float]:
        totals = {
            side: [sum(getattr(point, name) or 0 for point in result.points) for name in (part, whole)]
            for side, result in results.items()
        }
        return {side: top / bottom for side, (top, bottom) in totals.items() if bottom}

    found = []
    for part in ("input", "output"):
        means = shares(f"total_{part}_tokens", "completed")
        if means and max(means.values()) > min(means.values()) * (1 + _TOKEN_TOLERANCE):
            found.append(_listed(f"{part} tokens a request", {side: f"{mean:,.1f}" for side, mean in means.items()}))
    cached = shares("cached_tokens", "total_input_tokens")
    if cached and max(cached.values()) - min(cached.values()) > _CACHE_TOLERANCE:
        found.append(_listed("prefix-cache hits", {side: f"{share:.0%}" for side, share in cached.items()}))
    return found


def _listed(name: str, values: Mapping[str, Any]) -> str:
    return f"{name}: {', '.join(f'{_shown(value)} on {side}' for side, value in values.items())}"


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return "/".join(map(_shown, value))
    if isinstance(value, bool):
        return "enabled" if value else "disabled"
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
