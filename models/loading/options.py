"""What a user may say about how a model runs."""

import dataclasses

from ...common.errors import UserError
from ...kernels.formats import quantised
from ...paging.policies.names import DEFAULT_POLICY
from ..machine.kernel_choice import KernelChoice
from ..parallel.mesh import MeshShape
from ..weights.source import DEFAULT_MODEL

DTYPES = ("bfloat16", "float32")
EXPERT_DTYPES = tuple(quantised.BITS)


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The settings of every command that runs a model. Sizes are in bytes."""

    model: str = DEFAULT_MODEL
    dtype: str = "bfloat16"
    device_memory: int | None = None
    host_memory: int | None = None
    resident_experts: float | None = None
    random_weights: bool = False
    paging_policy: str = DEFAULT_POLICY
    pack_experts: bool | None = None  # None packs where it pays, or where the model would not fit otherwise.
    mesh: str | None = None  # As `MeshShape.parse` takes it. None uses every device.
    expert_placement: str | None = None  # A routing trace to place the experts by.
    expert_dtype: str | None = None  # One of `EXPERT_DTYPES` to quantise the experts to.
    revision: str | None = None  # The branch, tag or commit of a hub model.
    kernels: str | None = None  # As `KernelChoice.parse` takes it.

    @property
    def kernel_choice(self) -> KernelChoice:
        return KernelChoice.parse(self.kernels)

    def __post_init__(self) -> None:
        KernelChoice.parse(self.kernels)
        if self.mesh is not None:
            MeshShape.parse(self.mesh)
        if self.dtype not in DTYPES:
            raise UserError(f"The dtype {self.dtype!r} is not supported; use {' or '.join(DTYPES)}")
        if self.expert_dtype not in (None, *EXPERT_DTYPES):
            raise UserError(f"--expert_dtype={self.expert_dtype} is not supported; use {' or '.join(EXPERT_DTYPES)}")
        if self.expert_dtype and self.pack_experts:
            raise UserError("Quantised experts cannot be packed too; leave out --pack_experts or --expert_dtype")


def smaller_expert_dtypes(expert_dtype: str | None) -> tuple[str, ...]:
    """Those that take less memory, the mildest first."""
    return EXPERT_DTYPES[EXPERT_DTYPES.index(expert_dtype) + 1 :] if expert_dtype else EXPERT_DTYPES
