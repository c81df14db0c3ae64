"""Devices that this machine lacks, to compile for with their real compilers.

Only a process that does nothing else should use this module: it sets environment variables, and patches JAX where
such devices leave something unsaid.
"""

import importlib.util
import mmap
import os
import re
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from .backend import Platform


def absent_devices(platform: Platform, target: str, count: int = 1) -> list[Any]:
    """The first `count` devices of a TPU topology such as `v6e:2x4`, or `count` GPUs named like `H100`."""
    if platform == "tpu":
        # Without these, libtpu asks a cloud metadata server what machine it is on.
        os.environ.update(
            TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0", TPU_ACCELERATOR_TYPE="v6e-8"
        )
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # No chip is claimed, so none needs locking.
        return topologies.get_topology_desc(target, "tpu").devices[:count]
    # XLA gives every real GPU from Hopper on its own generation's instructions. One description leaves them out.
    description = re.sub(
        r"(major: (?:9|\d\d)\s+(?:minor: \d+\s+)?feature_extension: )NONE",
        r"\1ACCELERATED_FEATURES",
        _gpu_description(target),
    )
    _tell_mosaic(description)
    return topologies.get_topology_desc(target, "cuda", target_config=description, topology=f"1x1x{count}").devices


def absent_shardings(device: Any) -> tuple[jax.NamedSharding, jax.NamedSharding]:
    """Shardings for the device's own memory and for its host's pinned memory."""
    mesh = jax.sharding.Mesh([device], "device")
    on_device = jax.NamedSharding(mesh, jax.P())
    if device.platform == "tpu":
        return on_device, on_device.with_memory_kind("pinned_host")
    return on_device, _PinnedHostSharding(mesh, jax.P())


class _PinnedHostSharding(jax.NamedSharding):
    """An absent GPU lists no memory kinds, so JAX would silently drop `pinned_host`."""

    @property
    def memory_kind(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        return "pinned_host"

    # The inherited equality ignores the property, and JAX keeps only one of two equal shardings.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PinnedHostSharding) and super().__eq__(other)

    def __hash__(self) -> int:
        return hash((super().__hash__(), self.memory_kind))


def _tell_mosaic(description: str) -> None:
    """An absent GPU states no compute capability and no shared memory, so Mosaic would assume a Hopper's."""
    from jax.experimental.mosaic.gpu import core, utils

    def field(name: str) -> int:
        found = re.search(rf"\b{name}: (\d+)", description)
        return int(found[1]) if found else 0  # The text leaves out zeros.

    capability = field("major"), field("minor")
    utils._infer_arch = lambda: capability
    core._SMEM_SIZE_BOUND = field("shared_memory_per_block_optin")


def _gpu_description(name: str) -> str:
    """The text of a `GpuTargetConfigProto`. The CUDA plugin carries one for each GPU that it knows."""
    spec = importlib.util.find_spec("jax_plugins.xla_cuda13")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("compiling for a GPU needs jax[cuda13]")
    path = Path(spec.origin).with_name("xla_cuda_plugin.so")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as plugin:
        texts = [text.decode() for text in re.findall(rb"gpu_device_info \{[^\0]*", plugin)]
    named = [text for text in texts if re.search(f'device_description_str: "[^"]*{re.escape(name)}', text)]
    if not named:
        raise ValueError(f"the CUDA plugin describes no GPU named {name}")
    # The name also matches PCIe cards and MIG slices.
    return max(named, key=lambda text: int(re.findall(r"memory_bandwidth: (\d+)", text)[0]))
