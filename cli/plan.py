"""`pagedmoe plan`: whether a workload fits a platform, how fast it runs and what it costs, with no accelerator."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import jax
from absl import flags

from ..common.errors import UserError
from ..common.sizes import format_size
from ..compare.planner import Calibration, Prediction, Settings, calibrate, predict
from ..compare.planner.fixes import fixes
from ..compare.platforms import Platform, read_platform
from ..compare.results import Figures, Result, read_result
from ..compare.wording import dollars, number, rate_name
from ..compare.workloads import Finetuning, Serving, read_workload
from ..configs import config_names
from ..models.loading.options import ModelOptions
from ..models.machine.device import configure_jax
from ..models.weights.source import ModelSource
from ..serve.memory.limits import EngineOptions
from .options import define_options, read_options
from .parsing import command_flags
from .terminal import plain, print_table

_log = logging.getLogger(__name__)

FLAGS = command_flags()
define_options(FLAGS, ModelOptions)
_ENGINE_FLAGS = define_options(FLAGS, EngineOptions, without=["routing_trace"])
_PLATFORMS, _WORKLOADS = (", ".join(config_names(folder)) for folder in ("platforms", "workloads"))
flags.DEFINE_string("platform", None, f"A YAML file, or {_PLATFORMS}.", flag_values=FLAGS)
flags.DEFINE_string("workload", "chat", f"A YAML file, or {_WORKLOADS}.", flag_values=FLAGS)
flags.DEFINE_string("price_per_hour", None, "The machine's, in US dollars. Default: the platform's.", flag_values=FLAGS)
flags.DEFINE_string("trace", None, "A file that --routing_trace wrote, to narrow the range.", flag_values=FLAGS)
flags.DEFINE_list("results", [], "Files or folders that `bench --output` wrote, to calibrate on.", flag_values=FLAGS)
flags.DEFINE_bool("compile", False, "Also read the memory from the platform's compiler.", flag_values=FLAGS)
flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=FLAGS)

_MOST_MESHES = 3
_QUEUES = {"KV cache": "room in the KV cache", "lanes": "one of the --max_num_seqs places in a step"}


def main() -> int:
    if FLAGS.platform is None:
        raise UserError(f"There is no platform; add --platform with a YAML file or {_PLATFORMS}")
    overrides = {} if FLAGS.price_per_hour is None else {"price_per_hour": FLAGS.price_per_hour}
    platform, workload = read_platform(FLAGS.platform, overrides), read_workload(FLAGS.workload)
    if isinstance(workload, Finetuning) and (given := sorted(name for name in _ENGINE_FLAGS if FLAGS[name].present)):
        raise UserError(f"--{given[0]} does not apply to fine-tuning; leave it out")
    settings = Settings(
        read_options(FLAGS, ModelOptions), read_options(FLAGS, EngineOptions), trace=FLAGS.trace, compile=FLAGS.compile
    )
    jax.config.update("jax_platforms", "cpu")  # An accelerator that is here may be in use, and is not needed.
    configure_jax()
    source = settings.model.open()
    prediction = predict(source, platform, workload, settings, _calibration(platform, source))
    offered = [] if prediction.fits else fixes(source.architecture, platform, workload, settings)
    if FLAGS.json:
        print(json.dumps({"model": source.name, **prediction.to_dict(), "fixes": offered}))
        return 0
    print(
        plain(
            f"{workload.name}: {source.name} on {platform.name}"
            + f" ({platform.description})" * bool(platform.description)
        )
    )
    if prediction.result is None:
        _print_lines({"fits": f"no. {prediction.why_not}"})
        print("".join(f"{'or' if index else 'to fit':10}{fix}\n" for index, fix in enumerate(offered)), end="")
    else:
        _show(prediction, prediction.result, settings)
    return 0


def _calibration(platform: Platform, source: ModelSource) -> Calibration | None:
    if not FLAGS.results:
        return None
    paths = [Path(name).expanduser() for name in FLAGS.results]
    files = [file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])]
    calibration = calibrate([read_result(file) for file in files], platform, {source.name: source})
    if not calibration.rows:
        why = calibration.left_out[0] if calibration.left_out else "it holds no JSON file"
        raise UserError(f"Nothing in --results calibrates {platform.name} ({why}); run `bench` on that platform")
    for reason in calibration.left_out:
        _log.info("Left out of the calibration: %s", plain(reason))
    return calibration


def _show(prediction: Prediction, result: Result, settings: Settings) -> None:
    platform, workload = prediction.platform, result.workload
    others = [f"{mesh} ({speed:.0%})" for mesh, speed in list(prediction.mesh_speeds.items())[1 : 1 + _MOST_MESHES]]
    limit = f"{prediction.limited_by}"
    if prediction.short_of:
        limit += f"; at the highest rate, requests queue for {_QUEUES[prediction.short_of]}"
    price = "no price is known; add --price_per_hour"
    if platform.price_per_hour:
        price = f"{dollars(platform.price_per_hour)} an hour" + f", as of {platform.price_date}" * bool(
            platform.price_date
        )
    lines = {
        "fits": "yes" + f", with --mesh={prediction.mesh}" * (platform.devices > 1),
        "or with": others and f"{', '.join(others)} of that speed",
        "weights": result.resolved["weight_formats"],
        "experts": _residency(prediction, result),
        "back end": result.backend,
        "limit": limit,
        "price": price,
    }
    _print_lines(lines)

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
    if any(figures.intervals for figures in (*result.points, result.training) if figures):
        print("Figures are for Granite-like routing, and their ranges reach to uniform routing; --trace narrows them.")
    print("".join(f"{plain(note)}\n" for note in result.notes), end="")


def _show_speed(prediction: Prediction, result: Result) -> None:
    def money(value: float | None) -> str:
        return "-" if value is None else dollars(value)

    if training := result.training:
        cells = [_cell(training, name) for name in ("tokens_per_s", "step_time_s", "hours")]
        row = [f"{result.workload.steps:,} steps", *cells, money(prediction.dollars(training.hours))]  # pyright: ignore[reportAttributeAccessIssue]
        print_table(["predicted", "tokens/s", "step s", "hours", "cost"], [row])
        return
    columns = {"output tokens/s": "output_throughput", "TTFT ms": "median_ttft_ms", "TPOT ms": "median_tpot_ms"}
    if result.points[0].request_goodput is not None:
        columns["goodput/s"] = "request_goodput"
    if result.resolved["host_pool_bytes"]:
        columns["miss rate"] = "expert_miss_rate"
    rows = [
        [
            rate_name(point.request_rate),
            *(_cell(point, name) for name in columns.values()),
            money(prediction.dollars_per_million(point.output_throughput)),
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
    return f"{prediction.resident_experts:.0%} resident{packed}; the others are paged from the host"


def _print_lines(lines: Mapping[str, object]) -> None:
    print("".join(plain(f"{name:10}{text}\n") for name, text in lines.items() if text), end="")


def _cell(figures: Figures, name: str) -> str:
    if (value := getattr(figures, name)) is None:
        return "-"
    low, high = figures.intervals.get(name, (value, value))
    return number(value) + (f" ({number(low)}-{number(high)})" if high > 1.02 * low else "")


def _percent(share: float) -> str:
    return f"{share:.{1 if share < 0.1 else 0}%}"


def _largest(shares: Mapping[str, float]) -> str:
    ordered = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {share:.0%}" for name, share in ordered[:3] if share >= 0.05)
