"""`pagedmoe check`: the kernels on this device or compiled for another, or with `--full` the whole product."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable
from typing import Any

from absl import flags

from ..common.cache import cache_folder
from ..common.child import ChildError
from ..common.errors import UserError
from ..common.places import local_path
from ..compare.acceptance.run import SUMMARY, Acceptance
from ..compare.check.device import DeviceCheck
from ..compare.check.disk import disk_rate
from ..compare.check.timing import KernelTiming
from ..configs import config_names
from ..models.loading.options import ModelOptions
from ..models.machine.findings import Findings, findings_path
from ..models.machine.hardware import survey
from ..models.trials.attempt import KernelResult
from ..models.weights.source import open_model
from .options import define_options
from .parsing import command_flags

FLAGS = command_flags()
flags.DEFINE_string(
    "platform",
    None,
    f"Compile for this platform instead of running here: {', '.join(config_names('platforms'))}.",
    flag_values=FLAGS,
)
flags.DEFINE_list("model", config_names("models"), "The models whose sizes to use.", flag_values=FLAGS)
define_options(FLAGS, ModelOptions, only=["dtype"])
flags.DEFINE_bool(
    "peers", None, "Also time other people's kernels for the same jobs. Default: on a TPU or GPU.", flag_values=FLAGS
)
flags.DEFINE_bool("json", False, "Print one JSON object at the end.", flag_values=FLAGS)
flags.DEFINE_bool("full", False, "Run the whole product with random weights, stage by stage.", flag_values=FLAGS)
flags.DEFINE_string("output_dir", None, "For --full: the run's folder. It goes on with one there.", flag_values=FLAGS)
flags.DEFINE_float("minutes", None, "For --full: stop after this long. Default: when done.", flag_values=FLAGS)


def main() -> int:
    others = ("platform", "model", "dtype", "peers") if FLAGS.full else ("output_dir", "minutes")
    if given := [name for name in others if FLAGS[name].present]:
        raise UserError(f"--{given[0]} {'does not apply to' if FLAGS.full else 'needs'} --full; leave it out")
    try:
        return _accept() if FLAGS.full else _check_kernels()
    except ChildError as error:
        raise UserError(f"The device could not be checked: {error}. Is another program using it?") from error


def _accept() -> int:
    if not FLAGS.output_dir:
        raise UserError("--full needs a folder for what it finds; add --output_dir=DIR")
    if FLAGS.minutes is not None and not 0 < FLAGS.minutes < math.inf:
        raise UserError(f"--minutes is {FLAGS.minutes:g}, but must be above 0")
    run = Acceptance(local_path(FLAGS.output_dir, "--output_dir"), survey())
    for stage in run.run(FLAGS.minutes):
        print(f"{stage.status:8}{stage.name:24}{stage.reason or f'{stage.seconds:.0f} s'}", file=sys.stderr, flush=True)
    print(json.dumps(run.as_json()) if FLAGS.json else (run.folder / SUMMARY).read_text("utf-8").rstrip())
    if not run.complete:
        print("The time ran out before the last stage; the same command goes on from here", file=sys.stderr)
    return int(any(stage.status == "failed" for stage in run.stages.values()))


def _check_kernels() -> int:
    if FLAGS.platform is not None and FLAGS.peers:
        raise UserError("--peers times kernels on this device; leave out --platform, or see benchmarks/kernel_table.py")
    architectures = {name: open_model(name).architecture for name in FLAGS.model}
    report: dict[str, Any] = {"platform": FLAGS.platform, "kernels": []}
    if FLAGS.platform is None:
        for model, architecture in architectures.items():
            _check_here(DeviceCheck(model, architecture, survey(), FLAGS.dtype), report)
        _check_disk(report)
    else:
        from ..compare.check.compiled import check_for
        from ..compare.platforms import read_platform

        platform = read_platform(FLAGS.platform)
        for model, architecture in architectures.items():
            _show_kernels(check_for(platform, model, architecture, FLAGS.dtype), report)
    if FLAGS.json:
        print(json.dumps(report))
    passed, count = sum(kernel["ok"] for kernel in report["kernels"]), len(report["kernels"])
    saved = f"; later runs follow {report['saved']}" if "saved" in report else ""
    print(f"{passed} of {count} kernels passed{saved}", file=sys.stderr)
    return 0 if passed == count else 1


def _show(line: str) -> None:
    print(line, file=sys.stderr if FLAGS.json else sys.stdout, flush=True)


def _show_kernels(results: Iterable[KernelResult], report: dict[str, Any]) -> None:
    for index, result in enumerate(results):
        if index == 0:
            where = f"for {FLAGS.platform}" if FLAGS.platform else f"on {report['platform']}"
            _show(f"{result.model}: {result.backend}, {result.basis} {where}")
        _show(_line(result))
        report["kernels"].append(dataclasses.asdict(result))


def _check_here(check: DeviceCheck, report: dict[str, Any]) -> None:
    report["platform"] = kind = check.hardware.device_kind
    _show_kernels(check.kernels(), report)
    report |= {"link_bytes_per_s": Findings.read(kind).link_bytes_per_s, "saved": str(findings_path(kind))}
    if link := check.findings.link_bytes_per_s:
        _show(f"  misses are copied from the host at {link / 1e9:.1f} GB/s")
    plans, peers = report.setdefault("plans", []), report.setdefault("peers", [])
    for layer, plan in check.findings.plans:
        _show(f"  chosen for {layer.tokens} tokens: {plan}")
        plans.append({"model": check.model, "tokens": layer.tokens, **plan._asdict()})
    if check.findings.failures:
        _show(f"  later runs use {check.backend}")
    if FLAGS.peers or (FLAGS.peers is None and check.hardware.platform != "cpu"):
        try:
            for timings in check.peers():
                _show(f"  {timings[0].job}, {timings[0].tokens} tokens")
                for timing in timings:
                    _show(_timing_line(timing, timings[0].seconds))
                    peers.append(dataclasses.asdict(timing))
        except ChildError as error:
            print(f"  The other peers were not timed: {error}", file=sys.stderr)


def _check_disk(report: dict[str, Any]) -> None:
    report["disk_bytes_per_s"] = None
    try:
        report["disk_bytes_per_s"] = rate = disk_rate(cache_folder())
        _show(f"  experts are read from the cache's disk at {rate / 1e9:.1f} GB/s, a platform's disk_bandwidth")
    except UserError as error:
        print(f"  {error}", file=sys.stderr)


def _timing_line(timing: KernelTiming, ours: float | None) -> str:
    line = f"    {timing.maker:28}{timing.tiling:24}"
    if timing.seconds is None:
        return f"{line}refused: {timing.error}"
    return f"{line}{timing.seconds * 1000:9.3f} ms" + (f"   {timing.seconds / ours:.2f} times ours" if ours else "")


def _line(result: KernelResult) -> str:
    line = f"  {'ok' if result.ok else 'FAILED':7}{result.name:18} {result.shape:58}"
    if result.seconds is not None and result.relative_error is not None:
        line += f"{result.seconds * 1000:9.3f} ms   error {result.relative_error:.0e}"
    return line.rstrip() + (f"\n         {result.error}" if result.error else "")
