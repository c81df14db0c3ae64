"""A picture of a run's figures, in its folder."""

import io
import time
from collections.abc import Sequence

from etils import epath

from ...common.storage import explained
from .log import Entry

CURVES_FILE = "curves.png"
_SECONDS = 60  # Between drawings.
_MOST_POINTS = 1000
_NOT_DRAWN = ("step", "tokens", "tokens_per_s", "learning_rate", "grad_norm", "router_loss", "samples", "block")


class Curves:
    """A `Reporter` that draws a panel for the loss, and one for each other figure of quality."""

    def __init__(self, folder: epath.Path, earlier: Sequence[Entry]) -> None:
        self._file, self._points = folder / CURVES_FILE, dict[str, list[tuple[int, float]]]()
        for entry in earlier:
            self._keep(entry)
        self._drawn, self._is_stale = time.monotonic(), False

    def add(self, entry: Entry) -> None:
        self._keep(entry)
        self._is_stale = True
        if time.monotonic() - self._drawn > _SECONDS:
            self._draw()

    def close(self) -> None:
        if self._is_stale:
            self._draw()

    def _keep(self, entry: Entry) -> None:
        for name, value in entry.items():
            if name.removeprefix("eval_") not in _NOT_DRAWN:
                self._points.setdefault(name, []).append((entry["step"], value))

    def _draw(self) -> None:
        import numpy as np
        from matplotlib.figure import Figure

        names = list(dict.fromkeys(name.removeprefix("eval_") for name in self._points))
        columns = min(len(names), 3)
        rows = -(-len(names) // columns)
        figure = Figure(figsize=(1 + 3.6 * columns, 0.4 + 2.9 * rows))
        figure.subplots_adjust(0.14 / columns, 0.16 / rows, 0.98, 1 - 0.1 / rows, wspace=0.25, hspace=0.45)
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, place, title=name.replace("_", " "), xlabel="step")
            if points := self._points.get(name):  # A long run shows the means of neighbouring steps.
                parts = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
                axes.plot(*np.transpose([part.mean(0) for part in parts]), "C0", linewidth=1, label="training")
            if points := self._points.get(f"eval_{name}"):
                axes.plot(*np.transpose(points), "C1o-", markersize=4, label="held out")
            axes.locator_params("x", integer=True)
            axes.legend(frameon=False)
        figure.savefig(content := io.BytesIO(), format="png", dpi=80)
        with explained(f"Cannot write {self._file}", "check its free space and your access, then run the same command"):
            self._file.write_bytes(content.getvalue())
        self._drawn, self._is_stale = time.monotonic(), False
