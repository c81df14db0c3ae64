"""How `plan` prints one platform's prediction, and a ranking of several."""

from collections.abc import Mapping, Sequence

from ..common.sizes import format_size
from ..compare.planner import Option, Prediction, Settings
from ..compare.planner.fixes import carries
from ..compare.planner.sizing import missed
from ..compare.platforms import Platform
from ..compare.prices import MONTH_HOURS
from ..compare.results import Figures, Point, Result
from ..compare.wording import dollars, money, number, rate_name
from ..compare.workloads import Serving, Workload
from .terminal import plain, print_table

_MOST_MESHES = 3
_QUEUES = {"KV cache": "room in the KV cache", "lanes": "one of the --max_num_seqs places in a step"}


def show_options(options: Sequence[Option], workload: Workload) -> None:
    serving, able = isinstance(workload, Serving), [option for option in options if option.why_not is None]
    rows = [
        [
            option.platform.name,
            option.platform.provider or "",
            option.mesh or "",
            option.format or "",
            option.limit or "",
            "-" if option.resident_experts is None else _percent(option.resident_experts),
            *(
                [number(option.rate_per_machine or 0), _spread(option.machines or 0, option.machines_range)]
                if serving
                else [_spread(option.hours or 0, option.hours_range)]
            ),
            money(option.cost) if option.cost else "no price",
        ]
        for option in able
    ]
    figures = ["each, /s", "machines", "a month"] if serving else ["hours", "cost"]
    if able:
        print_table(["predicted", "price", "mesh", "format", "limit", "resident", *figures], rows, 5)
        print()
    width = max(len(option.platform.name) for option in options) + 2
    for option in options:
        print(plain(f"{option.platform.name:{width}}{option.command or _first_sentences(option.why_not or '')}"))
    notes = [note for option in able for note in option.notes]
    notes += [f"A month has {MONTH_HOURS} hours. Machines share the load at random, with none to spare."] * serving
    notes += ["A range holds 80% of the errors on published runs."] * any(
        x.machines_range or x.hours_range for x in able
    )
    print("".join(f"\n{plain(note)}" for note in dict.fromkeys(notes)))


def _first_sentences(text: str) -> str:
    """Planning for that platform alone gives the rest."""
    return ". ".join(text.split(". ")[:2])


def _spread(value: float, ends: tuple[float, float] | None) -> str:
    texts = [f"{x:,}" if isinstance(x, int) else number(x) for x in (value, *(ends or ()))]
    return texts[0] + (f" ({texts[1]}-{texts[2]})" if ends and ends[1] > 1.02 * ends[0] else "")


def show_prediction(prediction: Prediction, settings: Settings, offered: Sequence[str], option: Option | None) -> None:
    if prediction.result is None:
        _print_lines({"fits": f"no. {prediction.why_not}"})
        _print_offers("to fit", offered)
    else:
        _show(prediction, prediction.result, settings, offered, option)


def show_methods(predictions: Mapping[str, Prediction]) -> None:
    """Ways to tune for the same steps."""
    rows = []
    for name, one in predictions.items():
        if one.memory is None or one.result is None or (training := one.result.training) is None:
            rows.append([name, "does not fit", *["-"] * 5])
            continue
        resident, cost = one.resident_experts, one.dollars(training.hours)
        memory = [
            format_size(one.memory.device),
            format_size(one.memory.optimiser),
            _percent(1 if resident is None else resident),
        ]
        speed = [_cell(training, figure) for figure in ("tokens_per_s", "hours")]
        rows.append([name, *memory, *speed, "-" if cost is None else dollars(cost)])
    print()
    print_table(["predicted", "each device", "optimiser", "resident", "tokens/s", "hours", "cost"], rows)


def _print_offers(purpose: str, offered: Sequence[str]) -> None:
    print("".join(f"{'or' if index else purpose:10}{fix}\n" for index, fix in enumerate(offered)), end="")


def _carried(result: Result) -> str | None:
    if result.capacity is None or not isinstance(workload := result.workload, Serving):
        return None
    target, most = workload.goodput, result.capacity.within_target
    peak = f"{_cell(result.capacity.peak, 'request_throughput')} requests a second"
    if not target.limits:
        return peak
    if most is None:
        return f"no load within {target}: {missed(result.capacity.alone, target)}"
    return f"{_cell(most, 'request_throughput')} requests a second within {target}; its peak is {peak}"


def _takes(result: Result) -> str | None:
    if result.training is None or isinstance(result.workload, Serving):
        return None
    seconds = 3600 * result.training.hours
    units = ("days", 86400), ("hours", 3600), ("minutes", 60)
    unit, size = next((pair for pair in units if seconds >= 2 * pair[1]), ("seconds", 1))
    return f"{number(seconds / size)} {unit} for {result.workload.steps:,} steps (predicted)"


def _needs(option: Option) -> str | None:
    if not option.rate_per_machine or not option.machines:
        return None
    machines = f"{_spread(option.machines, option.machines_range)} machine{'s' * (option.machines > 1)}"
    return machines + (f", for {money(option.cost)} a month" if option.cost else "")


def _price(platform: Platform) -> str:
    if not platform.price_per_hour:
        return "no price is known; add --price_per_hour"
    facts = [f"{dollars(platform.price_per_hour)} an hour", platform.provider]
    text = ", ".join(filter(None, [*facts, platform.price_date and f"as of {platform.price_date}"]))
    if len(platform.prices) < 2:
        return text
    ends = (choose(platform.prices, key=lambda price: price.per_hour) for choose in (min, max))
    return f"{text}; from " + " to ".join(f"{dollars(platform.machine_price(price))} ({price})" for price in ends)


def _show(
    prediction: Prediction, result: Result, settings: Settings, offered: Sequence[str], option: Option | None
) -> None:
    platform, workload = prediction.platform, result.workload
    others = [f"{mesh} ({speed:.0%})" for mesh, speed in list(prediction.mesh_speeds.items())[1 : 1 + _MOST_MESHES]]
    limit = f"{prediction.limited_by}"
    if prediction.short_of:
        limit += f"; at the highest rate, requests queue for {_QUEUES[prediction.short_of]}"
    slow = isinstance(workload, Serving) and not carries(result)
    lines = {
        "fits": "yes"
        + f", with --mesh={prediction.mesh}" * (platform.devices > 1)
        + ", but it is too slow for this workload" * slow,
        "or with": others and f"{', '.join(others)} of that speed",
        "weights": result.resolved["weight_formats"],
        "experts": _residency(prediction, result),
        "back end": result.backend,
        "limit": limit,
        "carries": _carried(result),
        "takes": _takes(result),
        "price": _price(platform),
        "needs": option and _needs(option),
        "run": option and option.command,
    }
    _print_lines(lines)
    _print_offers("to carry", offered)

    print()
    budget = min(settings.model.device_memory or platform.device_memory, platform.device_memory)
    columns = {"weights": "weights", "experts": "experts"}
    columns |= {"KV": "kv"} if isinstance(workload, Serving) else {"optimiser": "optimiser"}
    columns |= {"temporaries": "temporaries", "in all": "device", "reserved": "reserved"}
    rows = [
        [memory.kind, *map(format_size, (*(getattr(memory, name) for name in columns.values()), budget, memory.host))]
        for memory in (prediction.memory, prediction.compiled)
        if memory
    ]
    print_table(["each device", *columns, "budget", "host pool"], rows)
    if (compiled := prediction.compiled) and compiled.decode_launches is not None:
        print(
            f"compiled: a token takes {compiled.decode_launches} launches and {compiled.host_waits} waits of the host"
        )

    print()
    _show_speed(prediction, result)

    print()
    names = {"MFU": "mfu", "bandwidth": "bandwidth_share", "tile fill": "tile_fill", "waves": "wave_efficiency"}
    names["occupancy"] = "occupancy"
    rows = [
        [name, number(1000 * phase.step_seconds), *(_percent(getattr(phase, field)) for field in names.values())]
        for name, phase in prediction.phases.items()
    ]
    print_table(["predicted", "step ms", *names], rows)
    for name, phase in prediction.phases.items():
        print(f"{name} waits for {_largest(phase.waits)}; in {_largest(phase.parts)}")

    print()
    if prediction.calibration.fit:
        print("A range holds 80% of the errors on published runs of models that the fit left out.")
    elif any(figures.intervals for figures in (*result.points, result.training) if figures):
        print("Figures are for Granite-like routing, and their ranges reach to uniform routing; --trace narrows them.")
    print("".join(f"{plain(note)}\n" for note in result.notes), end="")


def _show_speed(prediction: Prediction, result: Result) -> None:
    def priced(value: float | None) -> str:
        return "-" if value is None else dollars(value)

    if training := result.training:
        cells = [_cell(training, name) for name in ("tokens_per_s", "step_time_s", "hours")]
        row = [f"{result.workload.steps:,} steps", *cells, priced(prediction.dollars(training.hours))]  # pyright: ignore[reportAttributeAccessIssue]
        print_table(["predicted", "tokens/s", "step s", "hours", "cost"], [row])
        return

    def grows(point: Point) -> bool:
        limitless = isinstance(result.workload, Serving) and not result.workload.max_concurrency
        return limitless and result.is_overloaded(point)

    columns = {"output tokens/s": "output_throughput", "TTFT ms": "median_ttft_ms", "TPOT ms": "median_tpot_ms"}
    if result.points[0].request_goodput is not None:
        columns["goodput/s"] = "request_goodput"
    if result.resolved["host_pool_bytes"]:
        columns["miss rate"] = "expert_miss_rate"
    rows = [
        [
            rate_name(point.request_rate),
            *("grows" if "ttft" in name and grows(point) else _cell(point, name) for name in columns.values()),
            priced(prediction.dollars_per_million(point.output_throughput)),
        ]
        for point in result.points
    ]
    print_table(["predicted", *columns, "per million"], rows)


def _residency(prediction: Prediction, result: Result) -> str | None:
    if prediction.resident_experts is None:
        return None
    stored = result.resolved["expert_format"]
    packed = f", {stored}" if stored else ""
    if not result.resolved["host_pool_bytes"]:
        return f"all resident{packed}"
    where = f"a disk, where they take {format_size(size)}" if (size := result.resolved["disk_bytes"]) else "the host"
    return f"{prediction.resident_experts:.0%} resident{packed}; the others are paged from {where}"


def _print_lines(lines: Mapping[str, object]) -> None:
    print("".join(plain(f"{name:10}{text}\n") for name, text in lines.items() if text), end="")


def _cell(figures: Figures, name: str) -> str:
    if (value := getattr(figures, name)) is None:
        return "-"
    return _spread(value, figures.intervals.get(name))


def _percent(share: float) -> str:
    return f"{share:.{1 if share < 0.1 else 0}%}"


def _largest(shares: Mapping[str, float]) -> str:
    ordered = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {share:.0%}" for name, share in ordered[:3] if share >= 0.05)
