"""The trial that each kernel must pass, once, before a run on an accelerator uses it."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Collection, Iterator
from multiprocessing.pool import ThreadPool
from typing import Literal

from ... import kernels
from ...common import checksums
from ...common.child import ChildError
from ...common.errors import UserError
from ...kernels import norms, packing, routing
from ...kernels.backend import Backend
from ...kernels.expert_ffn.routed import choose_plan
from ...kernels.numerics import FP8
from ...kernels.plans import Plan
from ..architecture import Architecture
from ..deployment import Deployment
from ..formats import CodedFormat
from ..machine.findings import OPS, Failure, Findings, build_of
from ..machine.hardware import Hardware
from . import in_place
from .arrays import Case
from .attempt import KernelResult
from .cases import fitting_experts, kernel_cases
from .coded import dense_encodings, expert_slots
from .isolation import FirstDevice, attempt_all
from .pager import PagerCase, pager_cases
from .routed import expert_layer, routed_case, routed_name
from .stored import CODED, PACKED

# `shifted` is serving with LoRA or biases on the experts, which goes through the training kernels.
type Work = Literal["serving", "shifted", "training"]

PLATFORMS = ("gpu", "tpu")  # The CPU's kernels run in the tests.

_TOKENS = 256
_EXPERT_BYTES = 2**27
_MOST_CHILDREN, _CHILD_BYTES = 4, 4 * 2**30  # Of the device, with room for the largest experts.
_STEP_TOKENS = (1, 4, 16, 64, 256, 1024, 2048)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Use:
    """What a run asks of the kernels on one device."""

    architecture: Architecture
    rig: FirstDevice
    work: Work
    stored: str | None  # The format of its experts, as in `Case`.
    paged: bool
    fp8_cache: bool = False

    @classmethod
    def of(cls, deployment: Deployment, work: Work) -> "Use":
        rig = FirstDevice(deployment.dtype, deployment.backend)
        stored = CODED if isinstance(deployment.format, CodedFormat) else deployment.format.name
        return cls(deployment.layout.local, rig, work, stored, deployment.plan.paged, deployment.kv_dtype == FP8)

    @property
    def names(self) -> list[str]:
        """Of the cases that cover it. The pager comes last, as it rests on the others."""
        backend, names = self.rig.backend, [x.kernel(self.work == "training")[0] for x in self.architecture.mixers]
        reads_packed = packing.fuses(backend, self.work != "serving")
        names += ["fp8_attention"] * self.fp8_cache + ["coded_linear"] * bool(dense_encodings(self.architecture))
        names += ["norms"] * (self.work != "training" and norms.has_kernels(backend))
        if self.architecture.moe and self.work == "serving":
            names += [routed_name(plan, stored) for plan in self._plans for stored in self._served_formats]
        elif self.architecture.moe:
            kinds = {None: ["expert"], PACKED: ["expert", *[PACKED] * reads_packed], CODED: [CODED]}
            passes = ["forward", "backward"] if self.work == "training" else ["forward"]
            names += [f"{kind}_{one}" for kind in kinds.get(self.stored, ["quantised"]) for one in passes]
            names.append("grouped_matmul")
        if (moe := self.architecture.moe) and self.work != "training":  # Not every adapter is on the experts.
            names += ["routing"] * routing.has_kernel(moe.top_k, backend)
        names += ["unpack"] * (self.stored == PACKED and not reads_packed and packing.has_kernel(backend))
        if self.paged and self.work == "serving" and in_place.applies(self.architecture, self.rig.dtype, backend):
            names.append("in_place")
        ours = [name for name in dict.fromkeys(names) if backend.family(OPS.get(name, name)) != "xla"]
        copies = self.paged and backend.miss_copy != "host"
        return ours + ["miss_copy"] * copies + ["pager"] * (copies and self.work != "training")

    def cases(self, names: Collection[str]) -> Iterator[Case | PagerCase]:
        """At the model's own widths, with few tokens and few experts."""
        dtype, backend = self.rig.dtype, self.rig.backend
        small = fitting_experts(self.architecture, dtype, _EXPERT_BYTES) if self.architecture.moe else self.architecture
        # Only a prefill that fills a GPU takes attention's taller tiles. With fewer cores, these few tokens do.
        narrow = dataclasses.replace(backend, chip=backend.built_for._replace(cores=1))
        tall = (case for case in kernel_cases(small, dtype, narrow, _TOKENS) if case.name == "paged_attention")
        has_teams = backend.name == "pallas-gpu" and backend.built_for.hopper and "paged_attention" in names
        for case in itertools.chain(kernel_cases(small, dtype, backend, _TOKENS), tall if has_teams else ()):
            ours = case.stored in (None, self.stored) or case.name in ("fp8_attention", "coded_linear")
            if case.name in names and ours and OPS[case.name] != "expert_ffn":
                yield case
        for plan in self._plans if small.moe else ():
            for stored in (stored for stored in self._served_formats if routed_name(plan, stored) in names):
                yield routed_case(
                    small, 2 * plan.block_rows, plan, backend, stored, expert_slots(small, dtype, backend)
                )
        if "pager" in names:
            yield from pager_cases(small, backend, self.work == "shifted")

    def key(self, name: str, hardware: Hardware) -> str:
        """Changes with whatever could make the cases of that name fail after they have passed."""
        own, rig = self.architecture, self.rig
        mixing = (mixer.kernel(self.work == "training") for mixer in own.mixers)
        if not (sizes := [its for op, its in mixing if op == OPS[name]]):
            forms = {"expert_ffn": self._plans, "miss_copy": rig.backend.miss_copy}.get(OPS[name])
            sizes = [own.hidden, own.moe and own.moe.width, own.activation, self.stored, forms]
            sizes += [self.work] * (name == "pager")
            if name in ("norms", "routing"):
                sizes += [[mixer.kernel(False) for mixer in own.mixers], own.routing_sizes[1:]]
            if name.startswith(CODED):
                sizes += [dense_encodings(own), own.moe and expert_slots(own, rig.dtype, rig.backend)]
        source = checksums.of_source(*kernels.__path__)
        described = name, sizes, build_of(rig.backend, rig.dtype), hardware.runtime, source
        return checksums.of_bytes(repr(described).encode())[:16]

    @property
    def _plans(self) -> list[Plan]:
        layers = (expert_layer(self.architecture, tokens) for tokens in _STEP_TOKENS)
        return sorted({choose_plan(layer, self.rig.dtype, self.rig.backend) for layer in layers})

    @property
    def _served_formats(self) -> list[str | None]:
        """Packed experts are compared with plain ones, or are unpacked first."""
        if self.stored == PACKED:
            return [None, PACKED] if packing.fuses(self.rig.backend) else [None]
        return [self.stored]


def try_kernels(
    use: Use, hardware: Hardware, known: Findings, model: str, best: Backend, forced: Collection[str]
) -> Findings:
    """What new trials found, which is nothing once every kernel in use has passed. Call it again until then.

    `best` is the back end before any failure. The user has `forced` the forms of some ops, which are not tried.
    """
    names = [x for x in use.names if OPS[x] not in forced and use.key(x, hardware) not in known.passes]
    names = [name for name in names if name != "pager"] or names
    if not names:
        return Findings()

    def failure(name: str) -> Failure:
        if OPS[name] == "miss_copy":
            name = "miss_copy" if use.rig.backend.miss_copy == best.miss_copy else "pager"
        return Failure(name, model, build_of(best, use.rig.dtype))

    _log.info("Trying %s on this %s, once", ", ".join(names), hardware.device_kind)
    failed: dict[str, bool] = {}  # Whether the kernel itself is at fault.
    children, results = _children(hardware, len(names)), list[KernelResult]()

    def attempt_share(child: int) -> None:
        for result in attempt_all(functools.partial(_share, use, names, child, children), model, use.rig, "compared"):
            results.append(result)

    try:
        with ThreadPool(children) as threads:  # Unlike an executor, it does not wait for them after Ctrl-C.
            threads.map(attempt_share, range(children), 1)
    except ChildError as error:
        _log.warning("The kernels could not be tried (%s), so this run goes without them", error)
        failed = dict.fromkeys(names, False)
    for result in (result for result in results if not result.ok):
        _log.warning("%s failed its trial (%s): %s", result.name, result.shape, _first_line(result.error))
        failed[result.name] = failed.get(result.name, False) or result.at_fault
    passes = tuple(use.key(name, hardware) for name in names if name not in failed)
    lasting = Findings(tuple(failure(name) for name, at_fault in failed.items() if at_fault), passes=passes)
    try:
        lasting.save(hardware.device_kind)
    except UserError as error:
        _log.warning("%s", error)
    return Findings(tuple(map(failure, failed)), passes=passes)


def _children(hardware: Hardware, kernels: int) -> int:
    """A trial is mostly compiling, on one core. Only a GPU can be shared among processes."""
    room = hardware.usable[0] // _CHILD_BYTES if hardware.platform == "gpu" else 1
    return max(min(_MOST_CHILDREN, kernels, room, (os.cpu_count() or 1) // 2), 1)


def _share(use: Use, names: Collection[str], child: int, children: int) -> Iterator[Case | PagerCase]:
    return itertools.islice(use.cases(names), child, None, children)


def _first_line(text: str | None) -> str:
    return (text or "").strip().partition("\n")[0][:300]
