"""Several processes as one job: joining it, agreeing on values, and messages from the first process to the others."""

import dataclasses
import ipaddress
import itertools
import logging
import os
import pickle
import socket
import zlib
from collections.abc import Sequence
from typing import Any

import jax

from ...common.errors import UserError
from ...common.options import DEVICES

_JOIN_SECONDS = 600
_WAIT_MILLISECONDS = 1000  # Between two waits, a process can take a signal.

_log = logging.getLogger(__name__)
_rounds = itertools.count()
_count, _index = 1, 0


@dataclasses.dataclass(frozen=True)
class ProcessOptions:
    coordinator: str | None = DEVICES.option(
        None, "For several processes: HOST:PORT of process 0, or auto on a TPU slice or under Slurm."
    )
    num_processes: int | None = DEVICES.option(None, "How many processes there are, with --coordinator=HOST:PORT.")
    process_id: int | None = DEVICES.option(None, "Which of them this is, from 0.")
    heartbeat_timeout: int = DEVICES.option(30, "Seconds of silence from one process after which the others exit.")

    def __post_init__(self) -> None:
        count, index, (host, _, port) = self.num_processes, self.process_id, (self.coordinator or "").rpartition(":")
        if self.heartbeat_timeout < 2:
            raise UserError(f"--heartbeat_timeout is {self.heartbeat_timeout}, but must be at least 2 seconds")
        if self.coordinator in (None, "auto"):
            if (count, index) != (None, None):
                raise UserError(
                    "--num_processes and --process_id need the address of process 0: --coordinator=HOST:PORT"
                )
        elif not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UserError(f"--coordinator={self.coordinator} is no address; use HOST:PORT of process 0, or auto")
        elif count is None or index is None:
            raise UserError("--coordinator=HOST:PORT needs --num_processes and --process_id; or use --coordinator=auto")
        elif not 0 <= index < count:
            raise UserError(f"--process_id={index} is not one of {count} processes; they count from 0")


def join(options: ProcessOptions) -> None:
    """Call it before JAX uses a device. From then on, JAX ends this process once another has gone silent."""
    global _count, _index
    if options.coordinator is None:
        return
    role = "" if options.process_id is None else f", as process {options.process_id} of {options.num_processes}"
    _log.info("Waiting for the other processes%s", role)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the commands.
    given: dict[str, Any] = {}
    if options.coordinator != "auto":
        given = {
            "coordinator_address": options.coordinator,
            "coordinator_bind_address": options.coordinator if _is_loopback(options.coordinator) else None,
            "num_processes": options.num_processes,
            "process_id": options.process_id,
            "cluster_detection_method": "deactivate",
        }
    try:
        jax.distributed.initialize(
            initialization_timeout=_JOIN_SECONDS, heartbeat_timeout_seconds=options.heartbeat_timeout, **given
        )
    except ValueError as error:
        raise UserError(
            f"Cannot find the other processes ({error}); give --coordinator=HOST:PORT, --num_processes and --process_id"
        ) from error
    _count, _index = _job().num_processes, _job().process_id  # `jax.process_count` would open the devices.
    require_same({"--num_processes": _count}, "give them all the same")
    _log.info("Each of the %d processes has joined", _count)


def keep_in_step(platform: str) -> None:
    """Call it before the first program is traced."""
    if _count > 1 and platform == "cpu":
        # There a collective waits for ever unless each process has the very same program, and a program records the
        # Python frames that traced it. Those differ between processes, and from those of a cached program.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        jax.config.update("jax_enable_compilation_cache", False)


def count() -> int:
    """One unless `join` made a job. A program that starts `jax.distributed` itself has a model in each process."""
    return _count


def is_first() -> bool:
    """The first process writes files and listens for requests."""
    return _index == 0


def abandon(status: int) -> None:
    """Ends a job's process at once. An orderly exit would wait for the others, which may be waiting for this one."""
    os._exit(status)


def fail_in_step(error: Exception) -> None:
    """For an error that only this process of several sees. It ends, so no other can finish the step and use it."""
    if _count > 1:
        _log.error("pagedmoe: %s", error, exc_info=not isinstance(error, UserError))
        abandon(1)


def gather[T](value: T) -> list[T]:
    """Every process's value. They wait for each other here, on the host and with no time limit."""
    if _count == 1:
        return [value]
    name, others = f"gather/{next(_rounds)}", range(1, _count)
    if not is_first():
        _post(f"{name}/from", [_index], value)
        return _take(f"{name}/to", _index)
    values = [value, *(_take(f"{name}/from", process) for process in others)]
    _post(f"{name}/to", others, values)
    return values


def require_same(what: dict[str, Any], fix: str) -> None:
    """Refuses processes that would run different programs, which would hang or mix up their results."""
    first, *others = gather(what)
    for process, theirs in enumerate(others, 1):
        if name := next((name for name in first | theirs if first.get(name) != theirs.get(name)), None):
            raise UserError(
                f"Process 0 has {name} {first.get(name)}, but process {process} has {theirs.get(name)}; {fix}"
            )


def host_devices(own: int) -> int:
    """How many of the job's devices share one host's memory, given this process's."""
    hosts = gather((socket.gethostname(), own))
    return max(sum(size for other, size in hosts if other == host) for host, _ in hosts)


class Channel:
    """Messages from the first process to the others, in order. Sending waits for no reader and no device."""

    def __init__(self) -> None:
        channel = next(_rounds)
        self._names = (f"channel/{channel}/{number}" for number in itertools.count())

    def send(self, message: Any) -> None:
        _post(next(self._names), range(1, _count), message)

    def receive(self) -> Any:
        return _take(next(self._names), _index)


def _job() -> Any:
    """Its `client` is the coordinator's key-value store. JAX has no public name for it, and Orbax uses this one."""
    from jax._src.distributed import global_state

    return global_state


def _post(name: str, processes: Sequence[int], value: Any) -> None:
    data = zlib.compress(pickle.dumps(value), 1)
    for process in processes:
        _job().client.key_value_set_bytes(f"pagedmoe/{name}/{process}", data)


def _take(name: str, process: int) -> Any:
    key = f"pagedmoe/{name}/{process}"
    while True:
        try:
            data = _job().client.blocking_key_value_get_bytes(key, _WAIT_MILLISECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        else:
            _job().client.key_value_delete(key)
            return pickle.loads(zlib.decompress(data))


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
