"""What one kernel, copy or collective costs on one device.

A cost is a vector over `Column`, so that costs add and scale as arrays.
"""

import copy
import dataclasses
import enum
import math
import re

import numpy as np

from ...paging.budget import MemoryPlan
from ..platforms import Platform

type Cost = np.ndarray


class Column(enum.IntEnum):
    # Seconds, by what they wait for. They add up to the time.
    ARITHMETIC = 0
    MEMORY = 1
    LAUNCHES = 2
    HOST_LINK = 3
    INTERCONNECT = 4
    HOST = 5
    FLOPS = 6  # On real tokens.
    TILE_FLOPS = 7  # With the padding of buckets and tiles.
    WAVE_FLOPS = 8  # With the units that idle in a last wave too.
    BYTES = 9  # To and from device memory.
    BUSY = 10  # Seconds in matrix kernels.
    OCCUPIED = 11  # The same, weighted by the share of units that have a tile.
    NEEDED = 12  # Experts.
    MISSES = 13
    COPIED = 14  # Bytes.


WAITS = ("arithmetic", "memory bandwidth", "kernel launches", "host link", "interconnect", "host")
SECONDS = slice(len(WAITS))


def cost(**columns: float) -> Cost:
    vector = np.zeros(len(Column))
    for name, value in columns.items():
        vector[Column[name.upper()]] = value
    return vector


def seconds(costs: np.ndarray) -> float:
    return float(costs[..., SECONDS].sum())


@dataclasses.dataclass(frozen=True)
class Efficiency:
    """All but the times are shares of a peak. Calibration fits those down to `training`."""

    products: float  # Of arithmetic, in dense matrix products.
    experts: float  # Of arithmetic, in the experts' kernels.
    attention: float  # Of arithmetic.
    bandwidth: float  # Of memory bandwidth, when weights or KV stream.
    elementwise: float  # Of memory bandwidth, for norms, gathers, the sampler and the like.
    host_link: float
    interconnect: float
    launch_seconds: float  # Added to every kernel.
    step_seconds: float  # The host's work for a step.
    unpacking: float  # Of memory bandwidth: how fast packed or quantised experts come out as bfloat16.
    training: float = 1.0  # Scales the speed of a training step's kernels.
    kv_reading: float = 1.0  # Scales `bandwidth` in attention.
    score_flops: float = 0.0  # The softmax's work for each score, as the matrix arithmetic that takes as long.
    collective_seconds: float = 0.0  # To start one...
    hop_seconds: float = 0.0  # ...and for each further device.
    request_seconds: float = 0.0  # From the client to the scheduler...
    tokenising_seconds: float = 0.0  # ...and for each token of its prompt.
    sequence_seconds: float = 0.0  # The host's work for each answer in a step, which the device waits for.
    eager_seconds: float = 0.0  # The host's work for each kernel of a prefill, which has no graph to replay.

    def arriving(self, prompt: float) -> float:
        """The seconds until the scheduler has a request with so many tokens."""
        return self.request_seconds + prompt * self.tokenising_seconds


# Assumed. Calibration starts from these, and stays near one that its results say little about.
DEFAULT_EFFICIENCY = {
    "tpu": Efficiency(
        0.75, 0.65, 0.45, 0.85, 0.6, 0.85, 0.8, 1.5e-6, 1e-3, 2.0, collective_seconds=3e-6, hop_seconds=1e-6
    ),
    "gpu": Efficiency(
        0.7, 0.6, 0.5, 0.85, 0.6, 0.85, 0.8, 2.5e-6, 1e-3, 1.0, collective_seconds=8e-6, hop_seconds=1e-6
    ),
    "cpu": Efficiency(0.35, 0.3, 0.15, 0.7, 0.2, 0.7, 1.0, 8e-6, 1e-3, 1.5),
}
_LEAST_SPLIT_DEPTH = 512
# In launches. XLA runs a GPU's loops from the host, which waits for each turn's condition.
_TURN = {"tpu": 1, "gpu": 8, "cpu": 1}
_INTEGER_GAINS = {4: 2.5, 8: 1.4}  # By the bits of a code, over float32, with AVX2.


def _round_up(size: float, multiple: int) -> float:
    return math.ceil(size / multiple - 1e-9) * multiple


class Roofline:
    def __init__(self, platform: Platform, dtype: np.dtype, efficiency: Efficiency) -> None:
        self.platform, self.efficiency, self.itemsize = platform, efficiency, dtype.itemsize
        self.peak = platform.peak_flops(dtype)
        # The rows and the side that the matrix unit takes at a time, and the rows and columns of one unit's task.
        if platform.kind == "tpu":
            side = 128 if re.match(r"TPU v[2-5]\b", platform.generation) else 256
            self.rows, self._side, self._task = 128, side, (512, side)
        elif platform.kind == "gpu":
            rows = 64 if platform.generation == "9.0" else 16  # Of `wgmma`, or of `mma.sync`.
            self.rows, self._side, self._task = rows if dtype.itemsize == 2 else 1, 16, (128, 128)
        else:
            self.rows, self._side, self._task = 1, 16, (96, 32)

    def with_rows(self, rows: int) -> "Roofline":
        """For a GPU's kernels that can take so few rows at a time."""
        other = copy.copy(self)
        other.rows = min(rows, self.rows) if self.platform.kind == "gpu" else self.rows
        return other

    def product(
        self, rows: float, padded_rows: float, depth: float, columns: float, size: float = 0, speed: float = 1
    ) -> Cost:
        """[rows, depth] times a matrix [depth, columns]. A quantised one has its own `size` in bytes and `speed`."""
        traffic = (size or depth * columns * self.itemsize) + padded_rows * (depth + columns) * self.itemsize
        return self.blocks(rows, 1, padded_rows, depth, columns, traffic, self.efficiency.products * speed)

    def integer_speed(self, bits: int) -> float:
        """Of a CPU's products of such codes with 8-bit activations, as a multiple of those in the model's type."""
        gain = np.interp(bits, list(_INTEGER_GAINS), list(_INTEGER_GAINS.values()))
        return float(gain) * self.platform.peak_flops(np.float32) / self.peak

    def blocks(
        self, rows: float, count: float, block: float, depth: float, columns: float, traffic: float, efficiency: float
    ) -> Cost:
        """`count` products in one kernel, each of `block` rows, with `rows` real ones among them all."""
        issued_rows = block if self.rows == 1 else _round_up(block, self.rows)
        issued = 2 * count * issued_rows * _round_up(depth, self._side) * _round_up(columns, self._side)
        tasks = count * math.ceil(block / self._task[0]) * math.ceil(columns / self._task[1])
        if 0 < tasks < self.platform.compute_units:  # Libraries then split the contraction too.
            tasks *= max(min(self.platform.compute_units // tasks, depth // _LEAST_SPLIT_DEPTH), 1)
        return self.kernel(2 * rows * depth * columns, issued, tasks, traffic, efficiency)

    def kernel(self, flops: float, issued: float, tasks: float, traffic: float, efficiency: float) -> Cost:
        """The longer of its arithmetic, in whole waves of `tasks`, and its memory `traffic`, after a launch."""
        kind, units, tasks = self.platform.kind, self.platform.compute_units, max(tasks, 1)
        waved, occupancy = issued * _round_up(tasks, units) / tasks, min(tasks / units, 1)
        computing = waved / (self.peak * efficiency)
        # Half of a GPU's units are enough to fill its memory bus.
        reach = min(2 * occupancy, 1) if kind == "gpu" else occupancy
        reading = traffic / (self.platform.memory_bandwidth * self.efficiency.bandwidth * reach)
        # A core has no copy engine, so it hides the shorter of the two only in part.
        time = math.hypot(computing, reading) if kind == "cpu" else max(computing, reading)
        waits = (time, 0) if computing > reading else (0, time)
        work = flops, issued, waved, traffic, time, time * occupancy
        return np.array((*waits, self.efficiency.launch_seconds, 0, 0, 0, *work, 0, 0, 0))

    def elementwise(self, traffic: float, launches: float) -> Cost:
        time = traffic / (self.platform.memory_bandwidth * self.efficiency.elementwise)
        return cost(memory=time, bytes=traffic, launches=launches * self.efficiency.launch_seconds)

    def loop(self, turns: float, launches: float) -> Cost:
        """What an XLA loop adds, with so many `launches` in a turn."""
        return cost(launches=turns * (launches + _TURN[self.platform.kind]) * self.efficiency.launch_seconds)

    def unpack(self, size: float) -> Cost:
        return cost(arithmetic=size / (self.platform.memory_bandwidth * self.efficiency.unpacking))

    def copy(self, size: float) -> Cost:
        """From the host."""
        return cost(host_link=size / (self.platform.host_link * self.efficiency.host_link), copied=size, bytes=size)

    def fetch(self, size: float, plan: MemoryPlan, absent: float | None = None) -> Cost:
        """Experts from the pool. `absent` is the share that a cache of a disk lacks, if it is known."""
        copy = self.copy(size)
        if plan.cached is None:
            return copy
        if absent is None:  # It holds those of the slots too.
            absent = (plan.demand.count - max(plan.cached, plan.slots)) / (plan.demand.count - plan.slots)
        # Its seconds count as the host link's, which the disk feeds. A host's devices share one.
        return copy + cost(host_link=size * absent * plan.demand.host_devices / self.platform.disk_bandwidth)

    def gather(self, size: float, devices: int) -> Cost:
        """A ring in which each device gets the others' parts of `size` bytes. An all-to-all costs the same."""
        if devices == 1:
            return cost()
        kind = self.platform.kind
        rate = self.platform.interconnect * self.efficiency.interconnect
        if kind == "tpu" and devices == 2:  # Two chips share only one link.
            rate /= 2
        latency = self.efficiency.collective_seconds + (devices - 1) * self.efficiency.hop_seconds
        return cost(interconnect=latency + size * (devices - 1) / devices / rate)

    def reduce(self, size: float, devices: int) -> Cost:
        """An all-reduce: a scatter and a gather."""
        return 2 * self.gather(size, devices)


def hidden_behind(transfer: Cost, work: float) -> Cost:
    """`transfer`, with only the seconds that `work` seconds beside it leave exposed."""
    exposed, total = transfer.copy(), seconds(transfer)
    if total:
        exposed[SECONDS] *= max(1 - work / total, 0)
    return exposed
