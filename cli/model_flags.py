"""The flags of every command that runs a model."""

from typing import Any

from absl import flags

from ..models.loading.options import DTYPES, EXPERT_DTYPES, ModelOptions
from ..models.weights.source import DEFAULT_MODEL
from ..paging.policies.names import DEFAULT_POLICY, POLICY_FORMS
from .parsing import flag_size


class _Switch(flags.BooleanParser):
    def parse(self, argument: Any) -> Any:
        words = {"on": True, "off": False, "auto": None}
        return words[argument] if argument in words else super().parse(argument)


def define_model_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", DEFAULT_MODEL, "A hub id, a folder, or a name in configs/models.", flag_values=values)
    flags.DEFINE_string("revision", None, "A hub model's branch, tag or commit. Default: main.", flag_values=values)
    flags.DEFINE_enum("dtype", "bfloat16", DTYPES, "The type of weights and activations.", flag_values=values)
    quantising = "Quantise the experts, which changes the answers a little. Default: leave them as they are."
    flags.DEFINE_enum("expert_dtype", None, EXPERT_DTYPES, quantising, flag_values=values)
    flags.DEFINE_string(
        "device_memory", None, "Each device's budget, such as 24GiB. Default: what it has.", flag_values=values
    )
    flags.DEFINE_string(
        "host_memory", None, "The budget of the expert pools on each host. Default: what is free.", flag_values=values
    )
    flags.DEFINE_float(
        "resident_experts", None, "The share of experts in device memory. Default: all that fit.", flag_values=values
    )
    flags.DEFINE_string(
        "paging_policy", DEFAULT_POLICY, f"Which expert is evicted: {POLICY_FORMS}.", flag_values=values
    )
    packing = "Store experts losslessly in about 12 bits a weight: on, off or auto. Default: where it pays."
    flags.DEFINE(_Switch(), "pack_experts", None, packing, values, flags.ArgumentSerializer(), boolean=True)
    flags.DEFINE_string(
        "mesh",
        None,
        "Devices along data, fsdp, expert and tensor, such as expert=4,tensor=2. Default: all devices.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "expert_placement", None, "A routing trace. Experts chosen together in it share a device.", flag_values=values
    )
    flags.DEFINE_string(
        "kernels", None, "xla, or forms such as expert_ffn=split,miss_copy=loop. Default: the best.", flag_values=values
    )
    flags.DEFINE_bool("random_weights", False, "Use random weights, and download none.", flag_values=values)


def model_options(values: flags.FlagValues) -> ModelOptions:
    return ModelOptions(
        model=values.model,
        dtype=values.dtype,
        device_memory=_size(values, "device_memory"),
        host_memory=_size(values, "host_memory"),
        resident_experts=values.resident_experts,
        random_weights=values.random_weights,
        paging_policy=values.paging_policy,
        pack_experts=values.pack_experts,
        mesh=values.mesh,
        expert_placement=values.expert_placement,
        expert_dtype=values.expert_dtype,
        revision=values.revision,
        kernels=values.kernels,
    )


def _size(values: flags.FlagValues, name: str) -> int | None:
    return None if getattr(values, name) is None else flag_size(values, name)
