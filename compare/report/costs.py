"""The sections on money: what carries the load, the price at which a verdict flips, and the total cost."""

import math
from collections.abc import Iterator, Mapping

from ..planner.commands import command_for
from ..prices import MONTH_HOURS
from ..wording import dollars, listed
from ..workloads import Serving
from .document import Block, Cell, Chart, Charts, Figure, Section, Series, Table, figure
from .estimates import Estimate, machines
from .evidence import Contest, Evidence
from .outcomes import less_machine_time
from .speed import describe


def load(evidence: Evidence) -> Section | None:
    if not (contest := evidence.first("serve")) or not (rate := contest.rate):
        return None
    rows: list[dict[str, Cell]] = []
    for entry in contest.entries:
        result, price = contest.results.get(entry.side), entry.platform.price_per_hour
        count = result and machines(result, contest.target, rate)
        lacking = "Misses the target" if result else "Not measured" if entry.prediction.fits else "Does not fit"
        ours = entry.prediction.result if contest.kind == "predicted" and count else None
        rows.append(
            {
                "Workload": contest.workload.name,
                "Side": entry.side,
                "Machines": figure(count, "count", lacking),
                "A month": figure(count and count.times(price * MONTH_HOURS), "USD") if price else "No price",
                "Command": command_for(ours, entry.setup.program, entry.platform.kind) if ours else "",
            }
        )
    lead = f"{rate:g} requests a second: {describe(contest.workload)}, within {str(contest.target) or 'any latency'}."
    note = f"A month has {MONTH_HOURS} hours. Machines share the load at random, with none to spare."
    table = Table("Machines for the load", rows, note, brief=("Side", "Machines", "A month"))
    return Section("load", "Carrying the load", [lead, table])


def flip_prices(evidence: Evidence) -> Section | None:
    leads, others = (
        [row for one in group for row in _flip_rows(evidence, one)] for group in (evidence.leads, evidence.others)
    )
    if not leads and not others:
        return None
    note = "Each side is set against its cheapest rival, at that rival's price."
    blocks: list[Block] = [
        "Below its break-even price, a side is the cheaper one. Set your own price as price_per_hour.",
        Charts("", [chart for contest in evidence.leads if (chart := _flip_chart(evidence, contest))]),
        Table("Break-even prices", leads, note),
        Table(
            "The verdict at each listed price",
            [row for contest in evidence.leads for row in _listed_rows(evidence, contest)],
            "The other sides keep their prices. A spot machine can be taken back at any time.",
            brief=("Workload", "Side", "Price from", "Price an hour", "Cost", "Cheaper"),
        ),
        Table("Break-even prices of the other workloads", others, folded=True),
    ]
    return Section("prices", "The price at which the verdict flips", blocks)


def _hours(evidence: Evidence, contest: Contest) -> Mapping[str, Estimate]:
    """Empty if there is no ratio to be had."""
    outcome = less_machine_time(evidence, contest)
    return outcome.figures if outcome.ratio else {}


def _prices(contest: Contest) -> dict[str, float]:
    return {entry.side: price for entry in contest.entries if (price := entry.platform.price_per_hour)}


def _rival(side: str, hours: Mapping[str, Estimate], prices: Mapping[str, float]) -> str:
    """The cheapest other side, or the fastest if none has a price."""
    others = [other for other in hours if other != side]
    return min(others, key=lambda other: (other not in prices, hours[other].value * prices.get(other, 1)))


def _flip_rows(evidence: Evidence, contest: Contest) -> Iterator[dict[str, Cell]]:
    hours, prices = _hours(evidence, contest), _prices(contest)
    for side in hours:
        rival = _rival(side, hours, prices)
        pair = less_machine_time(evidence, contest, [side, rival])  # Its range allows for the cost model's error.
        assert pair.ratio is not None
        worth = pair.ratio if pair.winner == side else pair.ratio.inverse()
        yield {
            "Workload": contest.workload.name,
            "Side": side,
            "Against": rival,
            "Break-even price an hour": figure(worth.times(prices[rival]), "USD") if rival in prices else "",
            "As a multiple of the rival's": figure(worth, "ratio"),
            "Today": _today(prices.get(side), worth.value * prices[rival] if rival in prices else None),
        }


def _listed_rows(evidence: Evidence, contest: Contest) -> Iterator[dict[str, Cell]]:
    hours, prices = _hours(evidence, contest), _prices(contest)
    costs = {side: hours[side].value * price for side, price in prices.items() if side in hours}
    for side in costs if len(costs) > 1 else ():
        platform = contest.entry(side).platform
        for price in sorted(platform.prices, key=lambda price: price.per_hour) if platform.prices[1:] else ():
            cost = hours[side].times(amount := platform.machine_price(price))
            changed = costs | {side: cost.value}
            yield {
                "Workload": contest.workload.name,
                "Side": side,
                "Price from": str(price),
                "Date": price.date or "",
                "Price an hour": Figure(amount, "USD", "published" if price.source else "given"),
                "Cost": figure(cost, "USD"),
                "Cheaper": min(changed, key=changed.__getitem__),
            }


def _today(price: float | None, break_even: float | None) -> str:
    if price is None or break_even is None:
        return "no price" if price is None else "its rival has no price"
    return "cheaper" if price < break_even else "dearer" if price > break_even else "equal"


def _flip_chart(evidence: Evidence, contest: Contest) -> Chart | None:
    hours = _hours(evidence, contest)
    prices = {side: price for side, price in _prices(contest).items() if side in hours}
    if not prices:
        return None
    best = min(prices, key=lambda side: hours[side].value * prices[side])
    level = hours[best].value * prices[best]
    flips = {side: level / hours[side].value for side in hours if side != best}
    most = 1.25 * max([*prices.values(), *flips.values()])
    series = []
    for side, each in hours.items():
        series.append(Series(side, each.kind, [0, most], [0, most * each.value], style="line"))
        if price := prices.get(side):
            label = "at today's price"
            series.append(Series(side, each.kind, [price], [price * each.value], style="dot", label=label))
        if side in flips:
            label = f"breaks even at {dollars(flips[side])}"
            series.append(Series(side, each.kind, [flips[side]], [level], style="ring", label=label))
    what = "a million output tokens" if isinstance(contest.workload, Serving) else "the fine-tune"
    what = "a month" if contest.rate else what
    title = f"Cost of {what} ({contest.workload.name})"
    return Chart(title, "Price of the machine, $ an hour", "US dollars", series, level=(level, "cheapest today"))


def total_cost(evidence: Evidence) -> Section | None:
    serving, tuning = evidence.first("serve"), evidence.first("finetune")
    if serving is None:
        return None
    title = "Total cost against hours served"
    rates, tuned = _hours(evidence, serving), _hours(evidence, tuning) if tuning else {}
    prices, tuning_prices = _prices(serving), _prices(tuning) if tuning else {}
    fixed = {
        side: hours.times(tuning_prices[side])
        for side, hours in tuned.items()
        if side in tuning_prices and side in prices
    }
    blocks: list[Block] = []
    lines: dict[str, dict[str, tuple[Estimate, Estimate]]] = {}  # By what is held equal and side: a start and a slope.
    assert isinstance(serving.workload, Serving)
    need = max((rate for rate in serving.workload.request_rates if rate < math.inf), default=None)
    counts = {
        side: machines(serving.results[side], serving.target, need) if need else Estimate(1, serving.kind)
        for side in rates
        if side in prices
    }
    if tuning and tuning.kind == serving.kind and len(fixed.keys() & counts) > 1:
        counts = {side: count for side, count in counts.items() if side in fixed}
    else:
        fixed = {}
        blocks += ["The totals leave out the fine-tune, which has no cost of the same kind."] * bool(tuning)
    starts = {side: fixed.get(side, Estimate(0, serving.kind)) for side in counts}
    if len(counts) > 1:
        lines["hours"] = {side: (starts[side], count.times(prices[side])) for side, count in counts.items() if count}
    priced = list(counts)
    if len(priced) > 1 and not serving.rate:
        slopes = {side: prices[side] * rates[side].value / rates[priced[0]].value for side in priced}
        lines["tokens"] = {side: (starts[side], Estimate(slopes[side], serving.kind)) for side in priced}
    if not lines:
        unpriced = [entry.side for entry in serving.entries if entry.side not in prices]
        why = f"There is no price for {listed(unpriced)}; add price_per_hour to the comparison." if unpriced else ""
        return Section("total", title, [why or "Fewer than two sides have a cost that can be compared."])
    names = {
        "hours": f"The machines that carry {need:g} requests a second" if need else "The same hours on each machine",
        "tokens": f"The tokens that {(priced or [''])[0]} serves in those hours",
    }
    hours, rows, charts = evidence.comparison.serving_hours, [], []
    for equal, sides in lines.items():
        totals = [{side: start.plus(slope.times(one)) for side, (start, slope) in sides.items()} for one in hours]
        rows += [
            row
            for one, each in zip(hours, totals, strict=True)
            for row in total_rows(one, each, {"Served": names[equal]})
        ]
        span = max(
            min(hours[-1], 6 * max(start.value / slope.value for start, slope in sides.values()) or hours[-1]), 24
        )
        series = [
            Series(side, start.kind, [0, span], [start.value, start.value + span * slope.value], style="line")
            for side, (start, slope) in sides.items()
        ]
        charts.append(Chart(names[equal], "Hours served", "US dollars", series))
    note = (
        "A total is the fine-tune, if there is one, and then the hours of serving. A side has as many machines as the "
        f"highest rate of {serving.workload.name} takes, and none if it misses the latency target. Equal tokens suit "
        "work that can wait, as a faster side needs fewer hours for it."
    )
    return Section("total", title, [*blocks, Charts("", charts), Table("Totals", rows, note)])


def total_rows(hours: float, totals: Mapping[str, Estimate], place: Mapping[str, Cell]) -> Iterator[dict[str, Cell]]:
    """One row, with a column for each side."""
    best, second = sorted(totals, key=lambda side: totals[side].value)[:2]
    row = {**place, "Serving for": f"{hours:,g} hour{'s' * (hours != 1)}"}
    row |= {f"Total for {side}": figure(total, "USD") for side, total in totals.items()}
    if totals[best].value:
        ratio = totals[second].over(totals[best])
        yield row | {"Cheaper": best, "Cheaper by": Figure(ratio.value, "ratio", ratio.kind)}
