"""The flags that make one job of several processes."""

import logging

from absl import flags

from ..models.parallel import processes
from ..models.parallel.processes import ProcessOptions

_log = logging.getLogger(__name__)


def define_process_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "coordinator",
        None,
        "For several processes: HOST:PORT of process 0, or auto on a TPU slice or under Slurm.",
        flag_values=values,
    )
    flags.DEFINE_integer("num_processes", None, "How many there are, with --coordinator=HOST:PORT.", flag_values=values)
    flags.DEFINE_integer("process_id", None, "Which of them this is, from 0.", flag_values=values)
    flags.DEFINE_integer(
        "heartbeat_timeout",
        ProcessOptions.heartbeat_timeout,
        "Seconds of silence from one process after which the others exit.",
        flag_values=values,
    )


def join_processes(values: flags.FlagValues) -> None:
    options = ProcessOptions(values.coordinator, values.num_processes, values.process_id, values.heartbeat_timeout)
    if options.coordinator is not None:
        _log.info("Waiting for the other processes")
        processes.join(options)
        _log.info("Each of the %d processes has joined", processes.count())
