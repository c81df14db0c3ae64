"""An acceptance run as a page of Markdown, to paste into a bug report."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...common.sizes import format_size
from ..wording import number
from .stages import SERVING_SIDES

_SIDE_NAMES = {
    "resident": "resident",
    "paged": "paged, memory for half of the experts",
    "static_offload": "static offload, the same memory",
    "xla": "resident, plain XLA",
}
_IN_THE_RATES = {"decode_tokens_per_s", "prefill_tokens_per_s", "tokens_per_s", "miss_rate", "model", "result"}
_MOST_CHARACTERS = 400


def summary(record: Mapping[str, Any]) -> str:
    """`record` is the content of `acceptance.json`."""
    machine, stages = record["machine"], {stage["name"]: stage for stage in record["stages"]}
    statuses = [stage["status"] for stage in stages.values()]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    memory = [f"{format_size(size)} of free {name} memory" for name, size in record["memory"].items() if size]
    about = [machine["device"], f"JAX {machine['jax']}", machine["runtime"], *memory, record["date"]]
    rows = [[name, stage["status"], stage["seconds"], _details(stage)] for name, stage in stages.items()]
    parts = [
        f"# pagedmoe acceptance run: {counts}",
        _cell(", ".join(filter(None, about))),
        _table(["stage", "status", "seconds", "details"], rows),
        *_rates({name: stage["figures"] for name, stage in stages.items()}),
    ]
    return "\n\n".join(parts) + "\n"


def _details(stage: Mapping[str, Any]) -> str:
    figures = (f"{name} {_cell(value)}" for name, value in stage["figures"].items() if name not in _IN_THE_RATES)
    return stage["reason"] or ", ".join(figures)


def _rates(figures: Mapping[str, Mapping[str, Any]]) -> list[str]:
    model = next((each["model"] for each in figures.values() if "model" in each), None)
    if model is None:
        return []
    rows = []
    for side in SERVING_SIDES:
        serving, tuning = figures[f"serving_{side}"], figures.get(f"fine_tuning_{side}", {})
        rates = serving.get("decode_tokens_per_s"), serving.get("prefill_tokens_per_s"), tuning.get("tokens_per_s")
        rows.append([_SIDE_NAMES[side], *rates, serving.get("miss_rate")])
    return [
        f"Measured tokens a second for one stream, on {model}:",
        _table(["", "decode", "prefill", "fine-tuning", "miss rate"], rows),
        "Random weights route unlike real ones, so serving was timed on routing drawn from Granite's statistics. "
        "Paged fine-tuning keeps each layer's first experts, as static offload does.",
    ]


def _table(header: list[str], rows: Iterable[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in (header, ["---"] * len(header), *rows))


def _cell(value: Any) -> str:
    """An error's text may hold anything, and must stay in its cell."""
    text = number(value) if isinstance(value, float) else "" if value is None else " ".join(str(value).split())
    return text[:_MOST_CHARACTERS].replace("|", "/").replace("<", "&lt;")
