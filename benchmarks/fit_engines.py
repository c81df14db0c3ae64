"""Fits the other engines' efficiencies to their published runs, and writes `configs/engines` and the docs' plot.

    python benchmarks/fit_engines.py MEASURED RECIPES

MEASURED has gpu-serving.csv and tpu-serving.csv, and RECIPES is a clone of AI-Hypercomputer/tpu-recipes.
`docs/internals/engines.md` has their sources and columns. It takes about five minutes.
"""

import argparse
import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from matplotlib.figure import Figure

from pagedmoe.compare.planner.roofline import DEFAULT_EFFICIENCY
from pagedmoe.compare.platforms import read_platform
from published.cases import fits
from published.fit import Error, Prior, Problem
from published.runs import gpu_runs, tpu_runs, training_runs

ROOT = Path(__file__).parents[1]

_TRAINING = {"products": (0.7, 0.3), "experts": (0.6, 0.4), "attention": (0.5, 0.4)}
_TRAINING |= {"elementwise": (0.6, 0.4), "interconnect": (0.7, 0.4)}
_KERNELS = _TRAINING | {"bandwidth": (0.85, 0.1), "kv_reading": (1, 0.3), "launch_seconds": (2.5e-6, 0.5)}
_KERNELS |= {"collective_seconds": (3e-6, 0.7), "hop_seconds": (3e-7, 0.7)}
_KERNELS |= {"unpacking": (2, 0.5)}  # As vLLM's int4 experts in aiconfigurator's times of single layers.
_KERNELS |= {"score_flops": (256, 0.5)}  # A multiprocessor of an H100 does 4,096 of those, or 16 exponentials, a cycle.
_HOST = {"request_seconds": 0.01, "tokenising_seconds": 2e-6, "sequence_seconds": 1e-5, "eager_seconds": 4e-5}
_FIGURES = {"tpot": ("tpot", "itl"), "throughput": ("throughput", "tokens_per_s"), "ttft": ("ttft",)}
_LABELS = {"tpot": "TPOT, ms", "throughput": "tokens/s", "ttft": "TTFT, ms"}


def _priors(apart: float) -> dict[str, Prior]:
    """On a GPU the engines share most kernels, so their efficiencies lie close together."""
    kernels = {name: Prior(*x, apart / (2 if name == "bandwidth" else 1)) for name, x in _KERNELS.items()}
    return kernels | {name: Prior(value, 0.7, 0.7) for name, value in _HOST.items()}


def _by_figure(errors: Sequence[Error]) -> dict[str, list[Error]]:
    found = {name: [x for x in errors if any(part in x.figure for part in parts)] for name, parts in _FIGURES.items()}
    return {name: its for name, its in found.items() if its}


def _ratios(errors: Sequence[Error]) -> np.ndarray:
    return np.array([error.measured / error.predicted for error in errors])


def _range(errors: Sequence[Error]) -> list[float]:
    return [round(float(x), 2) for x in np.percentile(_ratios(errors), [10, 90])]


def _report(title: str, errors: Sequence[Error]) -> None:
    """`held` is the share of runs inside the range of the other models' errors."""
    for name, its in _by_figure(errors).items():
        models, medians, inside = sorted({x.run.model for x in its}), [], []
        for model in models:
            own, (low, high) = (
                [x for x in its if x.run.model == model],
                _range([x for x in its if x.run.model != model]),
            )
            inside += [low <= ratio <= high for ratio in _ratios(own)]
            medians.append(f"{model} {np.median(abs(1 / _ratios(own) - 1)):.0%}")
        error = np.median(abs(1 / _ratios(its) - 1))
        print(f"{title}, {name}: {len(its)} runs, median error {error:.1%}, range {_range(its)}, ", end="")
        print(f"held {np.mean(inside):.0%}; {', '.join(medians)}")


def _plot(groups: dict[str, list[Error]]) -> None:
    panels = [(title, name, its) for title, errors in groups.items() for name, its in _by_figure(errors).items()]
    figure, models = Figure((11, 10), layout="constrained"), sorted({x.run.model for *_, its in panels for x in its})
    axes, dots = figure.subplots(3, 3).ravel(), {}
    for (title, name, its), axis in zip(panels, axes, strict=False):
        for index, model in enumerate(models):
            if own := [(x.measured, x.predicted) for x in its if x.run.model == model]:
                style = {"color": f"C{index % 10}", "marker": "os"[index // 10]}
                dots[model] = axis.scatter(*np.transpose(own), s=10, alpha=0.7, linewidths=0, **style)
        axis.axline((its[0].measured,) * 2, (2 * its[0].measured,) * 2, color="gray", linewidth=0.7)
        axis.set(xscale="log", yscale="log", title=f"{title}: {_LABELS[name]}", xlabel="published", ylabel="predicted")
    for axis in axes[len(panels) :]:
        axis.set_axis_off()
    axes[len(panels)].legend([dots[model] for model in models], models, loc="center", markerscale=2, frameon=False)
    figure.savefig(ROOT / "docs/images/engines.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measured", type=Path)
    parser.add_argument("recipes", type=Path)
    arguments, left_out = parser.parse_args(), Counter[str]()
    on_gpus = list(gpu_runs(arguments.measured / "gpu-serving.csv", left_out))
    left_out["predicted not to fit"] = sum(not fits(run) for run in on_gpus)
    print(f"GPU runs left out: {dict(left_out)}")
    training = {name: Prior(*prior, 0.01) for name, prior in _TRAINING.items()}
    problems = {
        "GPU serving": ("gpu", list(filter(fits, on_gpus)), _priors(0.1)),
        "TPU serving": ("tpu", list(tpu_runs(arguments.measured / "tpu-serving.csv")), _priors(0.5)),
        "TPU training": ("tpu", list(training_runs(arguments.recipes)), training),
    }
    files: dict[str, dict[str, Any]] = {}
    groups = {}
    for title, (kind, runs, priors) in problems.items():
        problem = Problem(runs, DEFAULT_EFFICIENCY[kind], priors)
        logs, groups[title] = problem.solve()
        _report(title, groups[title])
        for engine in problem.engines:
            own = [run for run in runs if run.engine == engine]
            devices = ", ".join(sorted({run.platform.split("-")[1] for run in own}))
            files.setdefault(engine, {})[kind] = {
                "runs": f"{len(own)} published runs of {len({run.model for run in own})} models on {devices}",
                "generations": sorted({read_platform(name).generation for name in {run.platform for run in own}}),
                "ranges": {name: _range(its) for name, its in _by_figure(groups[title]).items()},
                "efficiency": dataclasses.asdict(problem.efficiency(logs, engine)),
            }
    _report("All serving", groups["GPU serving"] + groups["TPU serving"])
    for engine, content in files.items():
        text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=110)
        (ROOT / f"configs/engines/{engine}.yaml").write_text(f"# Written by benchmarks/fit_engines.py.\n{text}")
    _plot(groups)


if __name__ == "__main__":
    main()
