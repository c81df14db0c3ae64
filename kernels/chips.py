"""What kernels need to know of an accelerator to size their tiles and to weigh one form against another."""

import re
from typing import NamedTuple


class Chip(NamedTuple):
    """The best-known chip of a generation. Only `generation` and `fast_bytes` must hold for the others of it."""

    generation: str
    cores: int  # A GPU's SMs, or the cores that share a kernel on a TPU.
    fast_bytes: int  # Shared memory of an SM, or VMEM of a core.
    bytes_per_s: float  # Of device memory.
    flops: float  # Dense bfloat16 products, summed in float32.
    coherent: bool = False  # Whether a GPU with TMA has a coherent link to its host, as a GH200 does.

    @property
    def hopper(self) -> bool:
        """Whether a GPU has TMA and `wgmma`. On earlier and later ones the kernels use `cp.async` and `mma.sync`."""
        return self.generation == "9.0"

    @property
    def blackwell(self) -> bool:
        return self.generation in ("10.0", "12.0")

    def tile_bytes(self, thread_blocks: int) -> int:
        """For the tiles of each block that shares an SM. The rest is for the driver, barriers and reductions."""
        return self.fast_bytes // thread_blocks - 4096


A100 = Chip("8.0", 108, 164 << 10, 2039e9, 312e12)
RTX_3090 = Chip("8.6", 82, 100 << 10, 936e9, 71e12)
RTX_4090 = Chip("8.9", 128, 100 << 10, 1008e9, 165e12)
H100 = Chip("9.0", 132, 228 << 10, 3350e9, 989e12)
B200 = Chip("10.0", 148, 228 << 10, 7672e9, 2250e12)
RTX_5090 = Chip("12.0", 170, 100 << 10, 1792e9, 209.5e12)
V5E = Chip("TPU v5 lite", 1, 128 << 20, 819e9, 197e12)
V5P = Chip("TPU v5", 2, 64 << 20, 2765e9, 459e12)
V6E = Chip("TPU v6 lite", 1, 128 << 20, 1640e9, 918e12)
V7X = Chip("TPU7x", 1, 64 << 20, 3690e9, 1153e12)  # Half of a chip, whose two cores are two devices.


def gpu_chip(generation: str, coherent_link: bool = False) -> Chip | None:
    """For a compute capability, or None if the kernels do not cover it."""
    known = next((chip for chip in (A100, RTX_4090, H100) if chip.generation == generation), None)
    # No other chip of the same major version has less shared memory.
    chip = known or {"8": RTX_3090, "10": B200, "12": RTX_5090}.get(generation.partition(".")[0])
    return chip and chip._replace(coherent=coherent_link and (chip.hopper or chip.blackwell))


def tpu_chip(generation: str) -> Chip | None:
    """For a device kind, or None if the kernels do not cover it."""
    if generation.startswith("TPU v5"):
        return V5E if re.search("lite|v5e", generation) else V5P
    if generation.startswith("TPU v6"):
        return V6E
    return V7X if generation.startswith("TPU7") else None
