"""Whether a step caches experts or streams them. Plain Python."""

from typing import Literal

from ...models.parallel.layout import Layout

type Mode = Literal["cache", "stream"]

MODES = ("auto", "cache", "stream")

# Of the share of experts that a bucket's steps need. Between the two, the mode stays as it is.
_STREAM_ABOVE, _CACHE_BELOW = 0.9, 0.75
_SMOOTHING = 0.25


def bucket_modes(mode: str, bucket: int, layout: Layout) -> tuple[Mode, ...]:
    """Those that are compiled for a rank's bucket. Only in the middle ones does the better depend on the routing."""
    moe = layout.architecture.moe
    if moe is None or mode == "cache":
        return ("cache",)
    choices = bucket * layout.parts("experts") * moe.top_k / moe.experts  # Of each expert, from all its ranks.
    return ("stream",) if mode == "stream" or choices >= 64 else ("cache", "stream") if choices >= 2 else ("cache",)


class ModeSwitch:
    def __init__(self, mode: str, layout: Layout) -> None:
        self.last: Mode = "cache"
        self._mode = mode
        self._layout = layout
        self._shares: dict[int, float] = {}
        self._streaming: set[int] = set()

    def choose(self, bucket: int) -> Mode:
        modes = bucket_modes(self._mode, bucket, self._layout)
        self.last = modes[-1] if bucket in self._streaming else modes[0]
        return self.last

    def observe(self, bucket: int, needed_share: float) -> None:
        before = self._shares.get(bucket, needed_share)
        share = self._shares[bucket] = before + _SMOOTHING * (needed_share - before)
        if share > _STREAM_ABOVE:
            self._streaming.add(bucket)
        elif share < _CACHE_BELOW:
            self._streaming.discard(bucket)
