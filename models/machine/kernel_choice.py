"""`--kernels`: the forms that a user forces, whatever a check has found."""

import dataclasses
from typing import Any, Self

from ...common.errors import UserError
from ...kernels.backend import Backend

_OURS_OR_XLA = ("kernel", "xla")
FORMS = {
    "paged_attention": _OURS_OR_XLA,
    "flash_attention": _OURS_OR_XLA,
    "delta_rule": _OURS_OR_XLA,
    "delta_training": _OURS_OR_XLA,
    "indexed_attention": _OURS_OR_XLA,
    "expert_ffn": ("kernel", "fused", "split", "dispatched", "xla"),
    "expert_train": _OURS_OR_XLA,
    "grouped_matmul": _OURS_OR_XLA,
    "linear": _OURS_OR_XLA,
    "norms": _OURS_OR_XLA,
    "routing": _OURS_OR_XLA,
    "packing": _OURS_OR_XLA,
    "sampling": _OURS_OR_XLA,
    "miss_copy": ("kernel", "loop", "host"),
}


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    xla: bool = False  # For every op but those in `forms`.
    forms: tuple[tuple[str, str], ...] = ()  # (op, form)

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """From `auto`, `xla`, or choices such as `expert_ffn=split,miss_copy=loop`, which may follow `xla`."""
        parts = [part.strip() for part in (text or "").lower().split(",") if part.strip() not in ("", "auto")]
        forms: dict[str, str] = {}
        for op, _, form in (map(str.strip, part.partition("=")) for part in parts if part != "xla"):
            if op not in FORMS:
                raise UserError(f"--kernels has {op!r}; use auto, xla, or OP=FORM for {', '.join(FORMS)}")
            if form not in FORMS[op]:
                raise UserError(f"--kernels has {op}={form}, but its forms are {', '.join(FORMS[op])}")
            if forms.setdefault(op, form) != form:
                raise UserError(f"--kernels gives {op} two forms, {forms[op]} and {form}; keep one")
        if "xla" in parts and (op := next((op for op, form in forms.items() if _is_ours(form)), None)):
            raise UserError(f"--kernels=xla leaves no kernel for {op}={forms[op]}; name the other ops one by one")
        return cls("xla" in parts, tuple(forms.items()))

    @property
    def ops(self) -> frozenset[str]:
        return frozenset(dict(self.forms))

    def apply(self, backend: Backend) -> Backend:
        """`backend` is the best for the device and the model."""
        if self.xla:
            backend = dataclasses.replace(backend.fall_back("--kernels asks for it"), miss_copy="loop")
        for op, form in self.forms:
            has_form = (
                backend.miss_copy == "kernel"
                if op == "miss_copy"
                else backend.family(op) != "xla" or op in backend.failed
            )
            if _is_ours(form) and not has_form:
                raise UserError(f"--kernels asks for {op}={form}, but {backend} has no such kernel; leave it out")
            if (form == "fused" and backend.platform == "cpu") or (form == "split" and backend.platform != "gpu"):
                raise UserError(f"--kernels asks for {op}={form}, but {backend} has no such form; leave it out")
            changes: dict[str, Any] = {}
            if op == "miss_copy":
                changes = {"miss_copy": form}
            elif form == "xla":
                changes = {"failed": backend.failed | {op}}
            elif form != "kernel":
                changes = {"expert_forms": (form,)}
            backend = backend.changed(f"--kernels asks for {op}={form}", **changes)
        return backend


def _is_ours(form: str) -> bool:
    return form not in ("xla", "loop", "host")
