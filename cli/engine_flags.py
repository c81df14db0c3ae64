"""The flags that size the serving engine."""

import dataclasses

from absl import flags

from ..serve.memory.limits import EngineOptions
from .parsing import flag_size

_COUNTS = {
    "max_model_len": "The most tokens of a prompt and its answer. Default: what fits.",
    "max_num_seqs": "The most answers in a step, on each rank.",
    "max_num_batched_tokens": "The most tokens in a step, on each rank. Default: 2048, or 512 on a CPU.",
    "kv_cache_tokens": "The size of the KV cache on each rank. Default: what fits.",
    "speculative_tokens": "Tokens to draft by prompt lookup in each step.",
    "memory_splits": "How many splits between slots and KV to compile and move between.",
}


def define_engine_flags(values: flags.FlagValues) -> None:
    for name, summary in _COUNTS.items():
        flags.DEFINE_integer(name, getattr(EngineOptions, name), summary, flag_values=values)
    flags.DEFINE_string(
        "host_link_speed",
        None,
        "Bytes a second from the host, for choosing a split. Default: what `check` measured, or 25GB.",
        flag_values=values,
    )
    flags.DEFINE_bool("prefix_caching", True, "Reuse the KV of prompts that begin alike.", flag_values=values)


def engine_options(values: flags.FlagValues) -> EngineOptions:
    """Options whose flags the command lacks, such as those of `define_paging_flags`, keep their defaults."""
    given = {
        field.name: getattr(values, field.name) for field in dataclasses.fields(EngineOptions) if field.name in values
    }
    if values.host_link_speed is not None:
        given["host_link_speed"] = flag_size(values, "host_link_speed")
    return EngineOptions(**given)
