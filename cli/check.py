"""`pagedmoe check`: the kernels on this device, or compiled for another."""

import dataclasses
import json
import sys

from absl import flags

from ..compare.check import KernelResult, check_for, check_here
from ..compare.platforms import read_platform
from ..configs import config_names
from ..models.loading import DTYPES, ModelOptions, local_target
from ..models.source import open_model
from .parsing import command_flags

FLAGS = command_flags()
flags.DEFINE_string(
    "platform",
    None,
    f"Compile for this platform instead of running here: {', '.join(config_names('platforms'))}.",
    flag_values=FLAGS,
)
flags.DEFINE_list("model", config_names("models"), "The models whose sizes to use.", flag_values=FLAGS)
flags.DEFINE_enum("dtype", "bfloat16", DTYPES, "The type of weights and activations.", flag_values=FLAGS)
flags.DEFINE_bool("json", False, "Print one JSON object at the end.", flag_values=FLAGS)


def main() -> int:
    platform = None if FLAGS.platform is None else read_platform(FLAGS.platform)
    architectures = {name: open_model(name).architecture for name in FLAGS.model}
    where, results = FLAGS.platform, []
    table = sys.stderr if FLAGS.json else sys.stdout
    for model, architecture in architectures.items():
        if platform is None:
            target = local_target(architecture, ModelOptions(dtype=FLAGS.dtype))
            where, checked = (
                next(iter(target.memories.device.device_set)).device_kind,
                check_here(model, architecture, target),
            )
        else:
            checked = check_for(platform, model, architecture, FLAGS.dtype)
        for index, result in enumerate(checked):
            if index == 0:
                print(f"{model}: {result.backend}, {result.basis} {'for' if platform else 'on'} {where}", file=table)
            print(_line(result), file=table, flush=True)
            results.append(result)
    if FLAGS.json:
        print(json.dumps({"platform": where, "kernels": [dataclasses.asdict(result) for result in results]}))
    failed = sum(not result.ok for result in results)
    print(f"{len(results) - failed} of {len(results)} kernels passed", file=sys.stderr)
    return 1 if failed else 0


def _line(result: KernelResult) -> str:
    line = f"  {'ok' if result.ok else 'FAILED':7}{result.name:17}{result.shape:58}"
    if result.seconds is not None and result.relative_error is not None:
        line += f"{result.seconds * 1000:9.3f} ms   error {result.relative_error:.0e}"
    return line.rstrip() + (f"\n         {result.error}" if result.error else "")
