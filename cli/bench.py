"""`pagedmoe bench`: measure a workload on this machine, or on any OpenAI-compatible server."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from ..common.errors import UserError
from ..common.places import local_path, spare_inputs
from ..common.sizes import format_size
from ..compare.bench.client import ENDPOINTS, Server
from ..compare.platforms import Platform, read_platform
from ..compare.results import Figures, Result, check_folder, write_result
from ..compare.wording import file_name, number, rate_name
from ..compare.workloads import Finetuning, Serving, Workload, read_workload, workload_from
from ..configs import config_names
from ..models.loading.options import ModelOptions
from ..serve.memory.limits import EngineOptions
from .options import define_options, read_options
from .parsing import command_flags
from .progress import stage_progress
from .terminal import plain, print_table

FLAGS = command_flags()
_ENGINE_FLAGS = define_options(FLAGS, EngineOptions)
_LOCAL_FLAGS = _ENGINE_FLAGS | (define_options(FLAGS, ModelOptions) - {"model", "tokenizer"})

flags.DEFINE_list("workload", [], "A provided workload or a YAML file. Several share one engine.", flag_values=FLAGS)
flags.DEFINE_string("output", None, "The JSON file for the result; a folder for several.", flag_values=FLAGS)
flags.DEFINE_bool("json", False, "Print each result as JSON instead of a table.", flag_values=FLAGS)
flags.DEFINE_string("platform", None, "The platform that this machine is. Default: detected.", flag_values=FLAGS)
flags.DEFINE_string("side", None, "The side of a comparison that the result is for.", flag_values=FLAGS)
flags.DEFINE_string("base_url", None, "Measure the server at this address instead.", flag_values=FLAGS)

_OVERRIDES = {
    "request_rates": "Requests a second, such as 1,4,inf.",
    "num_prompts": "Requests at each rate.",
    "repeats": "Runs of each rate.",
    "prompts": "text, random, or a file of text or examples.",
    "data": "A file to fine-tune on.",
    "measured_steps": "Fine-tuning steps to time.",
    "seed": "For arrivals, prompts and examples.",
}
for _name, _summary in _OVERRIDES.items():
    flags.DEFINE_string(_name, None, f"{_summary} Default: the workload's.", FLAGS, module_name="Workload")

_SERVER: dict[str, Any] = {"flag_values": FLAGS, "module_name": "The server at --base_url"}
flags.DEFINE_multi_string("declare", [], "Its settings, as in dtype=bfloat16,kv_dtype=fp8.", **_SERVER)
flags.DEFINE_string("served_model_name", None, "The model to ask it for. Default: its first.", **_SERVER)
flags.DEFINE_string("api_key", None, "Its key. Default: $PAGEDMOE_API_KEY.", **_SERVER)
flags.DEFINE_enum("endpoint", "completions", list(ENDPOINTS), "Its route.", **_SERVER)
flags.DEFINE_integer("request_timeout", 600, "Seconds of silence that fail a request.", lower_bound=1, **_SERVER)
_SERVER_FLAGS = {flag.name for flag in FLAGS.get_flags_for_module(_SERVER["module_name"])}


def main() -> int:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax reports on a folder that nothing is saved in.
    workloads = _workloads()
    platform = read_platform(FLAGS.platform) if FLAGS.platform else None
    results = _of_server(workloads, platform) if FLAGS.base_url is not None else _of_this_machine(workloads, platform)
    failed = False
    for path, result in zip(_paths(workloads), results, strict=True):
        result = result.model_copy(update={"side": FLAGS.side})
        try:
            if path:
                write_result(result, path)
        finally:  # A full disk does not lose the figures.
            print(result.to_json(), end="") if FLAGS.json else _show(result)
        failed |= bool(result.points) and not any(point.completed for point in result.points)
    return int(failed)


def _workloads() -> list[Workload]:
    if not FLAGS.workload:
        raise UserError(
            f"There is no workload; add --workload with a YAML file or {', '.join(config_names('workloads'))}"
        )
    given = {name: value for name in _OVERRIDES if (value := getattr(FLAGS, name)) is not None}
    workloads = []
    for workload in map(read_workload, FLAGS.workload):
        _refuse(set(given) - set(type(workload).model_fields), f"does not apply to the workload {workload.name}")
        workloads.append(workload_from(workload.model_dump() | given, "the flags", Path()))
    return workloads


def _paths(workloads: Sequence[Workload]) -> list[Path | None]:
    if not FLAGS.output:
        return [None] * len(workloads)
    output = local_path(FLAGS.output, "--output")
    if len(workloads) == 1 and not output.is_dir() and not FLAGS.output.endswith("/"):
        if not output.exists():
            check_folder(output.parent)
        own = workloads[0].prompts if isinstance(workloads[0], Serving) else workloads[0].data
        spare_inputs(FLAGS.output, "--output", [*FLAGS.workload, FLAGS.platform, FLAGS.config, own])
        return [output]
    names = [file_name(workload.name) for workload in workloads]
    if len(set(names)) < len(names):
        raise UserError("Two workloads have one name, so one result would replace the other; rename one")
    check_folder(output)
    return [output / f"{name}.json" for name in names]


def _refuse(names: set[str], why: str) -> None:
    """A flag that would be ignored would make the result say something else than its user thinks."""
    if given := sorted(name for name in names if FLAGS[name].present):
        raise UserError(f"--{given[0]} {why}; leave it out")


def _of_server(workloads: Sequence[Workload], platform: Platform | None) -> Iterator[Result]:
    from ..compare.bench.remote import Declared, measure_server

    _refuse(_LOCAL_FLAGS, "cannot set up the server at --base_url, whose settings --declare records")
    if not all(isinstance(workload, Serving) for workload in workloads):
        raise UserError("A server cannot fine-tune; leave out --base_url, or give a serving workload")
    settings: dict[str, str] = {}
    for pair in (pair for given in FLAGS.declare for pair in _pairs(given)):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals and value):
            raise UserError(f"--declare has {pair!r}; write NAME=VALUE, such as dtype=bfloat16")
        settings[name] = value
    key = FLAGS.api_key or os.environ.get("PAGEDMOE_API_KEY")
    server = Server.at(FLAGS.base_url, api_key=key, endpoint=FLAGS.endpoint, timeout=FLAGS.request_timeout)
    model = FLAGS.model if FLAGS["model"].present else None
    declared = Declared(model, FLAGS.served_model_name, platform, settings, FLAGS.tokenizer)
    return measure_server([one for one in workloads if isinstance(one, Serving)], server, declared, stage_progress())


def _pairs(text: str) -> list[str]:
    """A mesh has commas and equals signs of its own, so it takes the rest of its flag."""
    before, mesh, rest = text.partition("mesh=")
    return [pair for pair in before.split(",") if pair.strip()] + [mesh + rest] * bool(mesh)


def _of_this_machine(workloads: Sequence[Workload], platform: Platform | None) -> Iterator[Result]:
    from ..compare.bench.local import measure_here

    _refuse(_SERVER_FLAGS, "is for another server, and needs --base_url")
    if any(isinstance(workload, Finetuning) for workload in workloads):
        if len(workloads) > 1:
            raise UserError("A fine-tuning workload needs a process of its own; give it to --workload alone")
        _refuse(_ENGINE_FLAGS, "does not apply to fine-tuning")
    return measure_here(
        workloads, read_options(FLAGS, ModelOptions), read_options(FLAGS, EngineOptions), platform, stage_progress()
    )


def _show(result: Result) -> None:
    machine = f"{result.devices or '?'} x {result.device}" if result.device else "undeclared hardware"
    lines = [
        f"{result.workload.name}: {result.model}, measured on {machine}",
        f"back end  {result.backend or result.engine}",
    ]
    if result.peak_memory_bytes:
        lines.append(f"memory    {format_size(result.peak_memory_bytes)} at its peak")
    print(plain("\n".join(lines)))
    if training := result.training:
        columns = {"tokens/s": "tokens_per_s", "step s": "step_time_s", "compile s": "compile_time_s", "hours": "hours"}
        cells = [_cell(training, name) for name in columns.values()]
        print_table([*columns, "MFU"], [[*cells, "-" if training.mfu is None else f"{training.mfu:.1%}"]], 0)
    else:
        columns = {"output tokens/s": "output_throughput", "goodput/s": "request_goodput"}
        for name in ("ttft", "tpot", "itl"):
            columns |= {f"{name.upper()} ms": f"median_{name}_ms", f"p99 {name.upper()}": f"p99_{name}_ms"}
        rows = [
            [rate_name(point.request_rate), str(point.failed), *(_cell(point, name) for name in columns.values())]
            for point in result.points
        ]
        print_table(["rate", "failed", *columns], rows)
    if any(figures.intervals for figures in (*result.points, *filter(None, [training]))):
        print(
            "In brackets: the 95% interval." + " Latencies are medians, beside their 99th percentiles." * (not training)
        )
    print("".join(f"{plain(note)}\n" for note in result.notes), end="", flush=True)


def _cell(figures: Figures, name: str) -> str:
    if (value := getattr(figures, name)) is None:
        return "-"
    interval = None if name.startswith("p99") else figures.intervals.get(name)
    return number(value) + (f" ({number(interval[0])}-{number(interval[1])})" if interval else "")
