"""What a user may say about how a model runs."""

import dataclasses

from ...common.errors import UserError
from ...common.options import DEVICES, MEMORY, MODEL
from ...kernels.formats import quantised
from ...paging.policies.names import DEFAULT_POLICY, POLICY_FORMS
from ..architecture import Architecture
from ..machine.kernel_choice import KernelChoice
from ..parallel.mesh import MeshShape
from ..tuned.source import open_model_or_run
from ..weights.matrices import WEIGHT_DTYPES, with_weight_dtype
from ..weights.source import DEFAULT_MODEL, ModelSource
from ..weights.weight_formats import WeightFormats, encoding_names

DTYPES = ("bfloat16", "float32")
EXPERT_DTYPES = tuple(quantised.BITS)


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The settings of every command that runs a model. Sizes are in bytes."""

    model: str = MODEL.option(
        DEFAULT_MODEL,
        "A hub id, a folder, a GGUF file, owner/name:Q4_K_M, a run of blocks, or a name in configs/models.",
    )
    dtype: str = MODEL.option("bfloat16", "The type of weights and activations.", choices=DTYPES)
    device_memory: int | None = MEMORY.option(None, "Each device's budget, such as 24GiB. Default: all.", size=True)
    host_memory: int | None = MEMORY.option(None, "Each host's budget for experts. Default: what is free.", size=True)
    resident_experts: float | None = MEMORY.option(None, "The share of experts on the device. Default: all that fit.")
    random_weights: bool = MODEL.option(False, "Use random weights, and download none.")
    paging_policy: str = MEMORY.option(DEFAULT_POLICY, f"Which expert is evicted: {POLICY_FORMS}.")
    pack_experts: bool | None = MEMORY.option(
        None, "Store experts losslessly in about 12 bits a weight: on, off or auto. Default: where it helps."
    )
    mesh: str | None = DEVICES.option(
        None, "Devices along data, fsdp, expert and tensor, such as expert=4,tensor=2. Default: all devices."
    )
    expert_placement: str | None = DEVICES.option(None, "A routing trace. Experts chosen together share a device.")
    expert_dtype: str | None = MODEL.option(
        None, "Quantise the experts, which changes the answers a little. Default: leave them.", choices=EXPERT_DTYPES
    )
    revision: str | None = MODEL.option(None, "A hub model's branch, tag or commit. Default: main.")
    kernels: str | None = MODEL.option(None, "xla, or forms such as expert_ffn=split,miss_copy=loop. Default: best.")
    weight_dtype: str | None = MODEL.option(
        None,
        "Quantise all matrices, which changes the answers a little. Default: leave them.",
        choices=tuple(WEIGHT_DTYPES),
    )
    tokenizer: str | None = MODEL.option(
        None, "A hub id or folder with a tokenizer and template. Default: the model's."
    )

    @property
    def kernel_choice(self) -> KernelChoice:
        return KernelChoice.parse(self.kernels)

    def open(self) -> ModelSource:
        return open_model_or_run(self.model, self.revision, self.tokenizer)

    def applied_to(self, architecture: Architecture) -> Architecture:
        """With the encodings that it is run in."""
        if not self.weight_dtype:
            return architecture
        return with_weight_dtype(architecture, self.weight_dtype, experts=not self.expert_dtype)

    def formats(self, source: ModelSource) -> WeightFormats:
        return WeightFormats(encoding_names(source.architecture), self.weight_dtype, self.expert_dtype)

    def smaller(self, name: str) -> dict[str, "ModelOptions"]:
        """With each value of `expert_dtype` or `weight_dtype` that takes less memory, by flag and the mildest first."""
        values, now = {"expert_dtype": EXPERT_DTYPES, "weight_dtype": tuple(WEIGHT_DTYPES)}[name], getattr(self, name)
        return {
            f"--{name}={value}": dataclasses.replace(self, pack_experts=None, **{name: value})
            for value in (values[values.index(now) + 1 :] if now else values)
        }

    def __post_init__(self) -> None:
        KernelChoice.parse(self.kernels)
        if self.mesh is not None:
            MeshShape.parse(self.mesh)
        if self.dtype not in DTYPES:
            raise UserError(f"The dtype {self.dtype!r} is not supported; use {' or '.join(DTYPES)}")
        if self.expert_dtype not in (None, *EXPERT_DTYPES):
            raise UserError(f"--expert_dtype={self.expert_dtype} is not supported; use {' or '.join(EXPERT_DTYPES)}")
        if self.weight_dtype not in (None, *WEIGHT_DTYPES):
            raise UserError(f"--weight_dtype={self.weight_dtype} is not supported; use {' or '.join(WEIGHT_DTYPES)}")
        if self.expert_dtype and self.pack_experts:
            raise UserError("Quantised experts cannot be packed too; leave out --pack_experts or --expert_dtype")
