"""Worker processes, for all work whose cost a request decides. A crash or a long run there ends only that request.

The server's own process has threads and a model, so it must not fork. It starts one small parent instead, which holds
the `context` and forks a worker whenever it is asked to. A worker ends when its connection is closed.
"""

import contextlib
import dataclasses
import gc
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Self

import psutil

from ...common.errors import UserError
from ...common.sizes import format_size
from .errors import ApiError, shorten

_IDLE_WORKERS = 16
_KEPT_GROWTH = 24 * 2**20  # A worker that has grown by more is not used again.
# A thread would not survive the fork. A backtrace of a failed allocation takes long, and nobody reads it.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"}


@dataclasses.dataclass(frozen=True)
class Allowance:
    """What a worker may spend on one request. The time is the processor's, so a busy machine refuses no more."""

    seconds: float = 0.7
    memory: int = 128 * 2**20

    def exceeded(self) -> UserError:
        return UserError(
            f"The request nests too deeply, or needs more than {self.seconds:g} s (--request_cpu_seconds) or "
            f"{format_size(self.memory)} (--request_memory) to read or to enforce; shorten it, or simplify its schema"
        )


class Worker:
    """One process, for one thread at a time. It runs `function(context, state, *arguments)`.

    `state` is a dict that lasts as long as the worker, so a worker that has put something there is not given back.
    """

    def __init__(self, connection: Connection, allowance: Allowance) -> None:
        self.connection = connection
        self.reusable = True
        self.seconds_left = allowance.seconds  # After the last call.
        self._allowance = allowance

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
        self.send(function, *arguments, seconds=seconds)
        return self.receive()

    def send(self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> None:
        """An argument that is a `PickleBuffer` arrives as bytes, and is not copied here, which would hold the GIL."""
        self.reusable = False
        buffers: list[pickle.PickleBuffer] = []
        job = function, arguments, self._allowance.seconds if seconds is None else seconds
        with contextlib.suppress(OSError):  # `receive` reports it.
            self.connection.send_bytes(pickle.dumps(job, 5, buffer_callback=buffers.append))
            for buffer in buffers:
                self.connection.send_bytes(buffer.raw())

    def receive(self) -> Any:
        try:
            result, error, self.seconds_left, self.reusable = self.connection.recv()
        except (EOFError, OSError):
            raise self._allowance.exceeded() from None
        if error:
            raise error
        return result


class Workers:
    """Any thread may use it. `context` must pickle: the parent gets a copy, and calls `warm_up` on that."""

    def __init__[C](self, context: C, warm_up: Callable[[C], None], allowance: Allowance) -> None:
        self._allowance = allowance
        self._setup = pickle.dumps((context, warm_up, allowance))
        self._idle: list[Worker] = []
        self._lock = threading.Lock()
        starter = ThreadPoolExecutor(1)
        self._started = starter.submit(self._start_parent)
        starter.shutdown(wait=False)

    def ready(self) -> Self:
        """Waits for the parent, which starts while the caller does other things."""
        self._started.result()
        return self

    def take(self) -> Worker:
        self.ready()
        with self._lock:
            while self._idle:
                if not (worker := self._idle.pop()).connection.poll():  # Only its death would be there to read.
                    return worker
            if self._parent.poll() is not None:  # Killed, perhaps for lack of memory.
                self._start_parent()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            return Worker(Connection(ours.detach()), self._allowance)

    def give_back(self, worker: Worker) -> None:
        if worker.reusable and len(self._idle) < _IDLE_WORKERS:
            self._idle.append(worker)
        else:
            worker.connection.close()

    def _start_parent(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.run_parent()"],
                stdin=theirs.fileno(),
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the server, which needs its workers while it drains.
            )
        weakref.finalize(self, _end_parent, self._parent, self._control)
        with Connection(os.dup(self._control.fileno())) as connection:
            connection.send_bytes(self._setup)
            connection.recv()


def _end_parent(parent: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    parent.wait()


def run_parent() -> NoReturn:
    """Forks a worker for each socket that arrives on standard input, until that is closed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A supervisor may send it to every process of the service.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers that have ended need no wait.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, ConnectionError), socket.socket(fileno=0) as control:
        with Connection(os.dup(0)) as connection:
            context, warm_up, allowance = connection.recv()
            warm_up(context)
            connection.send(None)
        gc.freeze()  # A collection would copy every page that the workers share.
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if not os.fork():
                try:
                    control.close()
                    _run_worker(Connection(descriptors[0]), context, allowance)
                finally:
                    os._exit(0)
            os.close(descriptors[0])
    os._exit(0)


def _run_worker(connection: Connection, context: Any, allowance: Allowance) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A library's last words may quote the request.
    process, state = psutil.Process(), {}
    size = process.memory_info().vms
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (size + allowance.memory, resource.getrlimit(resource.RLIMIT_AS)[1]))
    while True:
        function, arguments, seconds = pickle.loads(connection.recv_bytes(), buffers=iter(connection.recv_bytes, None))
        start, result, error = time.process_time(), None, None
        signal.setitimer(signal.ITIMER_PROF, max(seconds, 1e-3))  # Its signal ends the process, even in native code.
        try:
            result = function(context, state, *arguments)
        except ApiError as refusal:
            error = refusal.with_traceback(None)
        except UserError as refusal:
            error = UserError(shorten(str(refusal)))
        except (MemoryError, RecursionError):
            return
        except Exception:
            error = RuntimeError(f"In a worker:\n{traceback.format_exc()}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        del arguments
        left, grown = seconds - (time.process_time() - start), process.memory_info().vms - size
        connection.send((result, error, left, grown < _KEPT_GROWTH))
