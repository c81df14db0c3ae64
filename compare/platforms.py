"""The machines in `configs/platforms`, a user's own, and this one. `docs/reference/platforms.md` has the keys."""

import dataclasses
import difflib
import functools
import logging
import math
import os
import platform as host
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import psutil
from jax.typing import DTypeLike

from ..common.documents import find_document, read_yaml
from ..common.errors import UserError
from ..common.sizes import parse_size
from ..configs import config_names
from ..kernels.native.library import instruction_sets
from ..kernels.targets import absent_devices, absent_shardings
from ..models.architecture import Architecture
from ..models.machine.machine import Machine
from ..models.parallel.mesh import MeshShape
from ..models.parallel.spreading import memories_on
from ..models.trials.arrays import AnyDevice, Rig
from ..paging.pools.buffers import Memories
from .prices import Price, checked_date, choose_price, read_prices


class NotOffered(UserError):
    """The platform has no price from the provider that was asked for."""


_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Platform:
    """One machine. Sizes are in bytes, and rates in bytes a second in one direction."""

    name: str
    kind: Literal["cpu", "gpu", "tpu"]
    generation: str  # As in `Hardware`.
    compiler_target: str  # As `absent_devices` takes it.
    devices: int
    device_memory: int  # Of each device, as are the next seven.
    bfloat16_tflops: float = 0.0  # Dense, accumulating in float32.
    float32_tflops: float = 0.0  # At the highest precision.
    memory_bandwidth: int = 0
    compute_units: int = 1  # What a kernel's tiles are shared among: multiprocessors, TensorCores or cores.
    host_link: int = 0
    coherent_host_link: bool = False  # A GPU's kernels then read missing experts in place.
    interconnect: int = 0  # To the other devices.
    host_memory: int = 0  # Of the machine, as is the price.
    price_per_hour: float | None = None  # US dollars.
    price_date: str | None = None
    description: str = ""
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)  # By field.
    prices: tuple[Price, ...] = ()  # All that are known.
    provider: str | None = None  # Which of them is `price_per_hour`.
    disk_bandwidth: int = 0  # Without it, no experts are paged from disk.

    def machine_price(self, price: Price) -> float:
        return round(price.per_hour * (self.compute_units if self.kind == "cpu" else self.devices), 4)

    @property
    def unpriced(self) -> "Platform":
        """All that a speed depends on."""
        return dataclasses.replace(self, price_per_hour=None, price_date=None, prices=(), provider=None, sources={})

    @property
    def device(self) -> tuple[object, ...]:
        """Equal for machines of the same chip."""
        return self.kind, self.generation, self.bfloat16_tflops, self.memory_bandwidth

    def peak_flops(self, dtype: DTypeLike) -> float:
        """Of one device."""
        return 1e12 * (self.float32_tflops if jnp.dtype(dtype) == jnp.float32 else self.bfloat16_tflops)

    @property
    def machine(self) -> Machine:
        """To plan for."""
        usable = (self.device_memory,) * self.devices
        return Machine(
            self.kind,
            self.generation,
            self.devices,
            self.devices,
            usable,
            self.host_memory,
            has_disk=self.disk_bandwidth > 0,
            coherent_link=self.coherent_host_link,
        )

    def memories(self, mesh: MeshShape | None = None) -> Memories:
        """To compile for, under `with_compiler`. By default it has one device."""
        if self.kind == "cpu":
            return memories_on(mesh or MeshShape(), jax.devices("cpu"))
        devices = absent_devices(self.kind, self.compiler_target, self.devices)
        return memories_on(mesh or MeshShape(), devices, Memories(*absent_shardings(devices[0])))

    def rig(self, architecture: Architecture, dtype: DTypeLike) -> Rig:
        """To compile single kernels with, under `with_compiler`."""
        return AnyDevice(jnp.dtype(dtype), self.machine.kernels(architecture, dtype), self.memories())


def read_platform(name: str, overrides: Mapping[str, Any] | None = None, beside: Path | None = None) -> Platform:
    """`name` is a provided platform or a YAML file, whose path starts from `beside`. `overrides` replace its keys."""
    label, values = _read(name, beside, ())
    if overrides:
        values = _merged(label, values, dict(overrides), f"The platform {label}")
    needed = [*_REQUIRED, *(["interconnect"] if values.get("devices", 1) > 1 else [])]
    if missing := [key for key in needed if key not in values]:
        raise UserError(
            f"The platform {name} lacks {', '.join(missing)}; add them, or start from another with based_on"
        )
    if values["kind"] == "cpu" and values["devices"] != 1:
        raise UserError(f"The platform {name} is a CPU, which is one device; set compute_units to its cores")
    platform = Platform(**dict[str, Any](name=label, compiler_target="") | values)
    return platform if "price_per_hour" in values else _at_listed_price(platform)


def _at_listed_price(platform: Platform) -> Platform:
    if (price := choose_price(platform.prices, platform.provider)) is None:
        if platform.provider:
            known = ", ".join(map(str, platform.prices)) or "none"
            raise NotOffered(f"{platform.name} has no price from {platform.provider!r}; it has {known}")
        return platform
    sources = {"price_per_hour": f"{price}. {price.source}" if price.source else GIVEN, **platform.sources}
    amount = platform.machine_price(price)
    return dataclasses.replace(
        platform,
        price_per_hour=amount,
        price_date=platform.price_date or price.date,
        provider=str(price),
        sources=sources,
    )


def _read(name: str, beside: Path | None, chain: tuple[Path, ...]) -> tuple[str, dict[str, Any]]:
    """The platform's name, and its parsed keys over those that it inherits. `chain` has the files that led here."""
    try:
        path = find_document("platforms", name, beside)
    except UserError as error:
        close = difflib.get_close_matches(name, config_names("platforms"), n=1, cutoff=0.85)
        raise UserError(f"There is no platform {name!r}; did you mean {close[0]}?") if close else error from None
    if path.resolve() in chain:
        raise UserError(f"The platform {path} is based on itself; change based_on")
    values = read_yaml(path)
    base_name, base = "", _this_cpu() if values.get("kind") == "cpu" else {}
    if (parent := values.pop("based_on", None)) is not None:
        base_name, base = _read(str(parent), path.parent, (*chain, path.resolve()))
        base.pop("name", None)
    return path.stem, _merged(base_name, base, values, f"The platform {path}")


def _check_keys(values: Iterable[Any], known: list[str], where: str) -> None:
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            fix = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise UserError(f"{where} has the unknown key {key!r}; {fix}")


def _merged(base_name: str, base: dict[str, Any], given: dict[str, Any], where: str) -> dict[str, Any]:
    """An inherited source or date never stands beside a value that replaced its own."""
    _check_keys(given, [*_PARSERS, "prices", "sources", "based_on"], where)
    cited = given.pop("sources", None) or {}
    if "based_on" in given:
        raise UserError(f"{where} is already chosen; based_on belongs in a platform's own file")
    if not isinstance(cited, dict):
        raise UserError(f"{where} must give its sources as lines of the form `key: where its value is from`")
    cited = {key.strip(): str(text) for keys, text in cited.items() for key in str(keys).split(",")}
    _check_keys(cited, list(_PARSERS), f"{where}, under sources,")
    parsed = {key: _parsed(key, value, where) for key, value in given.items()}
    if parsed.get("price_per_hour") and "provider" in parsed:
        raise UserError(f"{where} is given both a price_per_hour and a provider; keep one")
    values, sources = dict(base), dict(base.get("sources", {}))
    if "devices" in base and (ratio := parsed.get("devices", base["devices"]) / base["devices"]) != 1:
        values["description"] = f"{parsed['devices']} of the devices of {base_name}"
        for key, digits in (("host_memory", None), ("price_per_hour", 2)):
            if base.get(key) is not None:
                values[key] = round(base[key] * ratio, digits)
                sources[key] = f"That of {base_name}, in proportion to the devices. {sources.get(key, '')}".strip()
    if "price_per_hour" in parsed:
        values |= {"price_date": None, "provider": None}
    elif parsed.keys() & {"prices", "provider"}:
        values.pop("price_per_hour", None)
        values.pop("price_date", None)
        sources.pop("price_per_hour", None)
    sources |= {key: GIVEN for key in parsed if key in SOURCED} | cited
    return values | parsed | {"sources": sources}


def _parsed(key: str, value: Any, where: str) -> Any:
    if value is None and key.startswith("price_"):
        return None
    if value is None and key == "disk_bandwidth":
        return 0
    if key == "prices":
        return read_prices(value or [], where)
    expected, parse = _PARSERS[key]
    if parse is _RATE[1] and re.search("[KMGT]b/s", str(value)):
        _log.warning("%s has %s: %s, which is read as bytes a second; if it is bits, divide it by 8", where, key, value)
    try:
        return parse(value)
    except (TypeError, ValueError, OverflowError, UserError) as error:
        raise UserError(f"{where} has {key}: {value!r}, but it must be {expected}") from error


def _checked[T](value: T, holds: Any) -> T:
    if not holds:
        raise ValueError(value)
    return value


def _positive(value: Any) -> float:
    return _checked(float(value), not isinstance(value, bool) and 0 < float(value) < math.inf)


def _size(value: Any) -> int:
    """A bare number is refused: `device_memory: 80` would be 80 bytes."""
    return _checked(size := parse_size(str(value)), size > 0 and re.search("[kmgt]", str(value).lower()))


def _generation(value: Any) -> str:
    """As JAX spells it."""
    text = _TEXT[1](value)
    return f"{text}.0" if text.isdigit() else _TPU_KINDS.get(text.lower().removeprefix("tpu").strip(" -")) or text


_TPU_KINDS = {"v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite", "v7": "TPU7x", "v7x": "TPU7x"}
type _Parser = tuple[str, Callable[[Any], Any]]
_TEXT: _Parser = "text", lambda value: _checked(str(value), isinstance(value, str | int | float))
_COUNT: _Parser = "a whole number above 0", lambda value: _checked(count := int(str(value)), 0 < count <= 2**16)
_NUMBER: _Parser = "a number above 0", _positive
_SIZE: _Parser = "a size such as 80GB", _size
_RATE: _Parser = "a rate such as 900GB/s", lambda value: _size(str(value).removesuffix("/s"))
_PARSERS: dict[str, _Parser] = {
    "name": _TEXT,
    "description": _TEXT,
    "kind": ("tpu, gpu or cpu", lambda value: _checked(value, value in ("tpu", "gpu", "cpu"))),
    "generation": ("text", _generation),
    "compiler_target": _TEXT,
    "devices": _COUNT,
    "device_memory": _SIZE,
    "bfloat16_tflops": _NUMBER,
    "float32_tflops": _NUMBER,
    "memory_bandwidth": _RATE,
    "compute_units": _COUNT,
    "host_memory": _SIZE,
    "host_link": _RATE,
    "coherent_host_link": ("true or false", lambda value: bool(("false", "true").index(str(value).lower()))),
    "interconnect": _RATE,
    "disk_bandwidth": _RATE,
    "price_per_hour": ("a number of US dollars above 0, such as 12.5", _positive),
    "price_date": ("a date such as 2026-05 or 2026-05-21", checked_date),
    "provider": _TEXT,
}
_FIGURES = ("device_memory", "bfloat16_tflops", "float32_tflops", "memory_bandwidth", "compute_units", "host_memory")
_REQUIRED = ("kind", "generation", "devices", *_FIGURES, "host_link")
GIVEN = "Given by the user"  # The source of a figure that cites none.
SOURCED = (*_FIGURES, "host_link", "interconnect", "price_per_hour")

# Of one core: two fused multiply-adds a cycle on a vector of float32. The bfloat16 instruction takes pairs.
_FLOPS_PER_CYCLE = {"avx512_bf16": (128, 64), "avx512": (64, 64), "avx2": (32, 32), "portable": (16, 16)}
_CORE_BANDWIDTH, _MOST_CPU_BANDWIDTH = 10 * 10**9, 100 * 10**9


def _this_cpu() -> dict[str, Any]:
    name, hertz = _processor()
    threads = psutil.cpu_count() or 1
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    cores = max(usable * (psutil.cpu_count(logical=False) or threads) // threads, 1)
    instructions, memory = instruction_sets()[0], psutil.virtual_memory().total
    bfloat16, float32 = (cores * hertz * flops / 1e12 for flops in _FLOPS_PER_CYCLE[instructions])
    bandwidth = min(cores * _CORE_BANDWIDTH, _MOST_CPU_BANDWIDTH)
    return {
        "description": f"{name}, {cores} core{'s' * (cores > 1)}, {instructions}",
        "device_memory": memory,
        "host_memory": memory,
        "bfloat16_tflops": bfloat16,
        "float32_tflops": float32,
        "compute_units": cores,
        "memory_bandwidth": bandwidth,
        "host_link": bandwidth // 2,  # A miss is a copy, which reads and writes.
    }


@functools.cache
def _processor() -> tuple[str, float]:
    """Its name and its clock, read once so that they stay the same through a run."""
    info = Path("/proc/cpuinfo")
    names = re.findall(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else []
    try:
        clock = psutil.cpu_freq()
    except (AttributeError, OSError, RuntimeError):  # Some systems do not tell.
        clock = None
    megahertz = round(clock.max or clock.current, -2) if clock else 0
    return names[0] if names else host.machine(), 1e6 * (megahertz or 3000)
