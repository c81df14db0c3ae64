"""The flags of the commands that generate, on how experts are paged."""

from absl import flags

from ..serve.memory.paging_mode import MODES


def define_paging_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "paging_mode", "auto", MODES, "Cache experts, stream them, or choose for each step.", flag_values=values
    )
    flags.DEFINE_string("routing_trace", None, "A file to record the routing in, for `replay`.", flag_values=values)
