"""The TPU compiler's own instruction schedule for a kernel, from the files that it dumps."""

import itertools
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from .transfers import Stretch

V6E_FLOPS_PER_CYCLE = 2 * 2 * 2 * 256 * 256  # Two matrix units, each of which takes two rows of bfloat16 a cycle.


def dump_flags(folder: Path) -> str:
    """For `LIBTPU_INIT_ARGS`, which the compiler reads once."""
    return f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex=final"


class Scheduled(NamedTuple):
    """A stretch of instructions between two branches that uses the matrix unit. A bundle takes a cycle to issue."""

    bundles: int
    busy: float  # In cycles with every matrix slot filled.


def schedule_kernel(call: Any, sharding: jax.sharding.Sharding, folder: Path) -> list[Scheduled]:
    """Compiles a jaxpr's call of a kernel by itself, which is far quicker than with the sorts around it."""
    for path in folder.iterdir():
        path.unlink()
    specs = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype, sharding=sharding) for var in call.invars]
    text = jax.jit(partial(call.primitive.bind, **call.params)).lower(*specs).compile().as_text() or ""
    (name,) = re.findall(r'%(\S+) = .*custom_call_target="tpu_custom_call"', text)
    return read_schedule(folder, name)


def read_schedule(folder: Path, kernel: str) -> list[Scheduled]:
    """Of the instruction whose name matches the glob `kernel` in the compiled program, in the order of its text."""
    (path,) = folder.glob(f"*-{kernel}-*final_hlo-static-per-bundle-utilization.txt")
    _, units, capacities, _, *bundles = path.read_text().splitlines()
    names = re.split(r",\s*", units.strip())
    matrix_unit = next(names.index(name) for name in ("MATMUL", "MXU") if name in names)
    filled = np.loadtxt(bundles, usecols=matrix_unit, ndmin=1) / int(capacities.split()[matrix_unit])

    (path,) = folder.glob(f"*-{kernel}-*[0-9]-final_bundles.txt")
    text = path.read_text()
    targets = re.findall(r"^ *(0x[0-9a-f]+) [A-Z]{2}:", text, re.MULTILINE)
    branches = re.findall(r"^ *(0x[0-9a-f]+) .*= sbr\.rel", text, re.MULTILINE)
    cuts = sorted({int(address, 16) for address in targets} | {int(address, 16) + 1 for address in branches})
    return [Scheduled(len(part), float(part.sum())) for part in np.split(filled, cuts) if part.any()]


def count_cycles(scheduled: Sequence[Scheduled], stretches: Sequence[Stretch]) -> float:
    """The bundles of each stretch, times how often it runs. The compiler reorders stretches, so they pair by size.

    Where it has merged or split some, each takes the rate of the smallest scheduled one that could hold it.
    """
    texts = sorted(scheduled, key=lambda text: text.busy)
    for runs in (stretches, [run for run in stretches if run.executed_flops]):
        if len(runs) == len(texts):
            ordered = scheduled if _kept_in_order(scheduled, runs) else texts
            pairs = zip(ordered, sorted(runs, key=lambda run: run.flops), strict=True)
            return sum(text.bundles * run.executed_flops / run.flops for text, run in pairs)
    total = 0.0
    for run in stretches:
        least = run.flops / V6E_FLOPS_PER_CYCLE
        text = next((text for text in texts if text.busy > 0.8 * least), texts[-1])
        total += text.bundles * max(least / text.busy, 1) * run.executed_flops / run.flops
    return total


def _kept_in_order(scheduled: Sequence[Scheduled], runs: Sequence[Stretch]) -> bool:
    """Whether ever larger stretches still stand in their order. Size misleads where a small one is much padded."""
    return all(
        run.flops < next_run.flops and text.bundles < next_text.bundles
        for (text, run), (next_text, next_run) in itertools.pairwise(zip(scheduled, runs, strict=True))
    )
