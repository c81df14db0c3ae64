"""Whole programs through the real TPU and GPU compilers.

A test marked `compiler` calls `with_compiler(platform.kind, function, ...)`. The function must live in `support`, so
that the compiler's process can import it, and gets its model from `planning.described`.
"""

from typing import NamedTuple

from pagedmoe.models.trials.attempt import custom_calls


class Report(NamedTuple):
    """What the compiler says of a program, in bytes."""

    custom_calls: tuple[str, ...]
    device: int  # Arguments, results that are not updated in place, and temporaries.
    device_temporaries: int
    host_arguments: int
    host_temporaries: int


def report(compiled):
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Report(
        custom_calls=custom_calls(compiled),
        device=memory.argument_size_in_bytes + results + memory.temp_size_in_bytes,
        device_temporaries=memory.temp_size_in_bytes,
        host_arguments=memory.host_argument_size_in_bytes,
        host_temporaries=memory.host_temp_size_in_bytes,
    )
