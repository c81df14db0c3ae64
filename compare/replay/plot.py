"""The plot of a replay."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ...common.errors import UserError
from .policies import MissCurves


def plot_curves(curves: MissCurves, path: Path) -> None:
    """The file's extension chooses its format."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()

    def draw(name: str, misses: list[int], **style: str) -> None:
        axes.plot(curves.resident_experts, [count / curves.uses for count in misses], ".", label=name, **style)  # pyright: ignore[reportArgumentType]

    for name, misses in curves.policies.items():
        draw(name, misses, linestyle="-")
    for (name, misses), line in zip(curves.baselines.items(), (":", "-.", "--"), strict=True):
        draw(name, misses, linestyle=line, color="dimgray")
    axes.set_title(f"{curves.model}\n{curves.decode_steps} decode steps, replayed", parse_math=False)
    axes.set(xlabel="Experts in device memory", ylabel="Misses per expert use", xlim=(0, 1), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write the plot {path}: {error}") from error
