"""`pagedmoe replay`: each paging policy's miss rate against memory, on a recorded routing trace."""

import dataclasses
import json
import math

from absl import flags

from ..common.errors import UserError
from ..common.places import local_path
from ..compare.replay.policies import MissCurves, miss_curves
from ..paging.budget import Demand, MemoryPlan
from ..paging.policies.names import DEFAULT_POLICY, POLICY_FORMS, load_policy
from ..paging.trace import Trace, read_trace
from .parsing import command_flags
from .progress import ProgressBars

FLAGS = command_flags()
flags.DEFINE_string("trace", None, "A file that --routing_trace wrote.", flag_values=FLAGS)
flags.DEFINE_list("paging_policy", [DEFAULT_POLICY, "lru"], f"Policies, each {POLICY_FORMS}.", flag_values=FLAGS)
flags.DEFINE_list(
    "resident_experts", None, "Shares of the experts in device memory. Default: each eighth.", flag_values=FLAGS
)
flags.DEFINE_string("output", None, "Write a plot to this .png, .svg or .pdf file.", flag_values=FLAGS)
flags.DEFINE_bool("json", False, "Print one JSON object of counts instead of a table.", flag_values=FLAGS)


def main() -> None:
    if FLAGS.trace is None:
        raise UserError("There is no trace; add --trace=FILE, from `pagedmoe generate --routing_trace=FILE`")
    output = FLAGS.output and local_path(FLAGS.output, "--output")
    trace = read_trace(local_path(FLAGS.trace, "--trace"))
    if not any(step.decoding for step in trace.steps):
        raise UserError(f"The routing trace {FLAGS.trace} has no decode steps; record longer answers")
    policies = {name: load_policy(name, trace.layers, trace.experts, trace.top_k) for name in FLAGS.paging_policy}
    demand = Demand(trace.layers, trace.experts, expert_bytes=0, weights=0)
    quotas = [MemoryPlan(demand, slots, paged=True).quotas for slots in _slot_counts(trace)]
    curves = miss_curves(trace, policies, quotas, ProgressBars())
    print(json.dumps(dataclasses.asdict(curves)) if FLAGS.json else _table(curves), flush=True)
    if output:
        from ..compare.replay.plot import plot_curves  # matplotlib is slow to import.

        plot_curves(curves, output)


def _slot_counts(trace: Trace) -> list[int]:
    total = trace.layers * trace.experts
    if not FLAGS.resident_experts:
        return sorted({max(total * eighths // 8, trace.layers) for eighths in range(1, 8)})
    counts = set()
    for text in FLAGS.resident_experts:
        try:
            slots = math.floor(float(text) * total + 1e-9)
        except (ValueError, OverflowError):
            slots = 0
        if not trace.layers <= slots <= total:
            raise UserError(f"--resident_experts has {text!r}; use fractions from 1/{trace.experts} to 1, such as 0.5")
        counts.add(slots)
    return sorted(counts)


def _table(curves: MissCurves) -> str:
    rows = {"resident experts": [f"{share:.1%}" for share in curves.resident_experts]}
    for name, misses in (curves.policies | curves.baselines).items():
        rows[name] = [f"{count / curves.uses:.3f}" for count in misses]
    width = max(map(len, rows))
    lines = [name.ljust(width) + "".join(cell.rjust(8) for cell in cells) for name, cells in rows.items()]
    return "\n".join([f"{curves.model}: misses per expert use in {curves.decode_steps} decode steps, replayed", *lines])
