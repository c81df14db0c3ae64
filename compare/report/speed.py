"""The sections on serving and fine-tuning: each side's speed and cost, and latency against load."""

import math
from collections.abc import Callable, Iterator, Sequence

from ..results import PERCENTILE, Result
from ..wording import rate_name
from ..workloads import Finetuning, Serving
from .document import Bars, Block, Cell, Chart, Charts, Figure, Section, Series, Table, figure
from .estimates import Estimate, capacity, machine_hours, speed
from .evidence import Contest, Entry, Evidence

_LATENCIES = {"ttft": "Time to first token", "tpot": "Time per output token"}
_RANGES = {
    "measured": " Under a measured figure is its 95% interval.",
    "predicted": " Under a predicted figure is its range: for pagedmoe from Granite-like to uniform routing, and "
    "for another engine what holds 80% of the errors on published runs.",
}


def _ranges(rows: Sequence[dict[str, Cell]]) -> str:
    marks = {cell.mark for row in rows for cell in row.values() if isinstance(cell, Figure) and cell.range}
    return "".join(text for mark, text in _RANGES.items() if mark in marks)


def _bars(table: Table, titles: dict[str, str]) -> Charts:
    return Charts("", [bars for header, title in titles.items() if (bars := Bars(title, table, header)).items])


def _rows(
    evidence: Evidence, kind: str, cells: Callable[[Contest, Entry, Result], dict[str, Cell]], first: str
) -> list[dict[str, Cell]]:
    """A side's measurement and its prediction have a row each. `first` is the column that says what is missing."""
    rows: list[dict[str, Cell]] = []
    for contest in (contest for contest in evidence.contests if contest.workload.kind == kind):
        for entry in contest.entries:
            place: dict[str, Cell] = {"Workload": contest.workload.name, "Side": entry.side}
            if not entry.measured and any(other.measured for other in contest.entries):
                rows.append(place | {first: "Not measured"})
            shown = [entry.measured] if entry.measured and contest.kind == "measured" else entry.results
            rows += [place | cells(contest, entry, result) for result in shown] or [place | {first: "Does not fit"}]
    return rows


def _cost(entry: Entry, hours: Estimate | None) -> Cell:
    price = entry.platform.price_per_hour
    return "" if hours is None else figure(hours.times(price), "USD") if price else "No price"


def _per_unit(entry: Entry, result: Result) -> dict[str, Cell]:
    """The whole machine is paid for, whatever part of it is used."""
    rate, price = speed(result), entry.platform.price_per_hour
    if rate is None:
        return {"Tokens/s a machine": "All failed"}
    return {
        "Tokens/s a machine": figure(rate, "tokens/s"),
        "Tokens/s a chip": figure(rate.times(1 / (result.devices or entry.platform.devices)), "tokens/s"),
        "Tokens a dollar": figure(rate.times(3600 / price), "tokens/USD") if price else "No price",
    }


def _limit(entry: Entry, result: Result) -> str:
    prediction = entry.prediction
    return "" if result.kind != "predicted" else ", ".join(filter(None, [prediction.limited_by, prediction.short_of]))


def serving(evidence: Evidence) -> Section | None:
    lead = evidence.first("serve")
    if lead is None:
        return None

    def cells(contest: Contest, entry: Entry, result: Result) -> dict[str, Cell]:
        return _per_unit(entry, result) | {
            "Tokens/s within target": figure(capacity(result, contest.target), "tokens/s", "Misses it"),
            "Cost of a million tokens": _cost(entry, machine_hours(result, contest.target)),
            "Limited by": _limit(entry, result),
        }

    contests = [contest for contest in evidence.contests if isinstance(contest.workload, Serving)]
    rows = _rows(evidence, "serve", cells, "Tokens/s a machine")
    note = (
        "All are output tokens. The first three figures are at the peak. The cost is that of a machine kept busy "
        "within the latency target, which the 90th percentiles must keep. A prediction is for a load that goes on; "
        "between two measured loads, the throughput is interpolated."
    )
    brief = ("Workload", "Side", "Tokens/s a machine", "Tokens/s a chip", "Tokens a dollar", "Cost of a million tokens")
    targets = {contest.workload.name: str(contest.target) or "none" for contest in contests}
    each = "; ".join(f"{name}: {target}" for name, target in targets.items())
    table = Table("Serving throughput and cost", rows, note + _ranges(rows), brief=brief)
    titles = {
        "Tokens/s a machine": "Output tokens a second, at the peak",
        "Cost of a million tokens": "Cost of a million output tokens, within the target",
    }
    target = next(iter(targets.values())) if len(set(targets.values())) == 1 else each
    blocks: list[Block] = [f"Latency target: {target}.", _bars(table, titles), table]
    for contest in sorted(contests, key=lambda contest: contest is not lead):
        title = f"Latency against load: {describe(contest.workload)}"
        blocks.append(Charts(title, list(_latency_charts(contest)), folded=contest is not lead))
    loads = [row for contest in contests for row in _load_rows(contest)]
    blocks.append(Table("Every load", loads, _ranges(loads), folded=True))
    return Section("serving", "Serving", blocks)


def describe(workload: Serving | Finetuning) -> str:
    if isinstance(workload, Serving):
        most = f", at most {workload.max_concurrency} at once" if workload.max_concurrency else ""
        return f"{workload.name} ({workload.input_len:,} tokens in, {workload.output_len:,} out{most})"
    tokens = f"{workload.batch_size} \N{MULTIPLICATION SIGN} {workload.max_length:,} tokens"
    method = "tuned by blocks" if workload.recipe().tunes_weights else f"LoRA rank {workload.lora_rank}"
    return f"{workload.name} ({workload.steps:,} steps of {tokens}, {method})"


def _latency_charts(contest: Contest) -> Iterator[Chart | Bars]:
    measured = contest.kind == "measured"
    shown = [(entry.side, result) for entry in contest.entries for result in entry.results[: 1 if measured else 2]]
    rates = sorted({point.request_rate or math.inf for _, result in shown for point in result.points})
    for name, title in _LATENCIES.items():
        series = []
        for side, result in shown:
            found = {
                rates.index(point.request_rate or math.inf): estimate
                for point in result.points
                if (estimate := Estimate.of(point, f"{PERCENTILE}_{name}_ms", result.kind))
            }
            values, band = [one.value for one in found.values()], [one.ends for one in found.values()]
            series += [Series(side, result.kind, list(found), values, band)] if found else []
        limit = contest.target.limits.get(name)
        ticks = [rate_name(rate).removesuffix("/s") for rate in rates]
        if series and len(rates) == 1:
            cells = [{"Workload": "", "Side": one.side, name: Figure(one.y[0], "ms", one.mark)} for one in series]
            yield Bars(f"{title}, 90th percentile, in ms", Table("", cells), name)
        elif series:
            level = (limit, "target") if limit else None
            yield Chart(f"{title}, 90th percentile", "Requests a second", "Milliseconds", series, True, ticks, level)


def _load_rows(contest: Contest) -> Iterator[dict[str, Cell]]:
    columns = {"Output tokens/s": ("output_throughput", "tokens/s"), "Goodput/s": ("request_goodput", "requests/s")}
    for name in (*_LATENCIES, "itl"):
        for statistic in ("median", "p90", "p99"):
            columns[f"{name.upper()} {statistic}, ms"] = f"{statistic}_{name}_ms", "ms"
    columns |= {"Failed": ("failed", "count"), "Expert misses": ("expert_miss_rate", "share")}
    for entry in contest.entries:
        for result in entry.results:
            for point in result.points:
                place = {"Workload": contest.workload.name, "Side": entry.side, "Load": rate_name(point.request_rate)}
                found = {
                    header: (Estimate.of(point, name, result.kind), unit) for header, (name, unit) in columns.items()
                }
                yield place | {header: figure(*one) for header, one in found.items()}


def finetuning(evidence: Evidence) -> Section | None:
    def cells(contest: Contest, entry: Entry, result: Result) -> dict[str, Cell]:
        training = result.training
        assert training is not None
        hours = machine_hours(result, contest.target)
        return {
            "Hours": figure(hours, "hours"),
            "Cost": _cost(entry, hours),
            **_per_unit(entry, result),
            "Step, s": figure(Estimate.of(training, "step_time_s", result.kind), "s"),
            "Compiling, s": figure(Estimate.of(training, "compile_time_s", result.kind), "s"),
            "MFU": "" if training.mfu is None else Figure(training.mfu, "share", result.kind),
            "Limited by": _limit(entry, result),
        }

    if not (rows := _rows(evidence, "finetune", cells, "Hours")):
        return None
    jobs = [describe(contest.workload) for contest in evidence.contests if isinstance(contest.workload, Finetuning)]
    brief = ("Workload", "Side", "Hours", "Cost", "Tokens/s a machine", "Tokens/s a chip")
    note = "Tokens leave out padding. Measured hours are worked out from the first steps."
    table = Table("Time and cost to fine-tune", rows, note + _ranges(rows), brief=brief)
    blocks: list[Block] = [f"{'; '.join(jobs)}.", _bars(table, {"Hours": "Hours", "Cost": "Cost"}), table]
    return Section("finetuning", "Fine-tuning", blocks)
