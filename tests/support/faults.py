"""Native kernels that lie, crash or hang, in every process that starts while they are `injected`."""

import importlib
import os
import signal
import time

import jax

_VARIABLE = "PAGEDMOE_TEST_FAULTS"


def inject(monkeypatch, folder, **faults):
    """`faults` gives an op `lie`, `crash` or `hang`. This process's own kernels stay sound."""
    (folder / "sitecustomize.py").write_text(f"import {__name__} as faults\nfaults.install()\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv(_VARIABLE, ",".join(f"{op}={fault}" for op, fault in faults.items()))


def install():
    for op, _, fault in (each.partition("=") for each in os.environ[_VARIABLE].split(",") if each):
        module = importlib.import_module(f"pagedmoe.kernels.{op}.native")
        setattr(module, op, _faulty(getattr(module, op), fault))


def _faulty(kernel, fault):
    def strike():
        os.kill(os.getpid(), signal.SIGSEGV) if fault == "crash" else time.sleep(3600)

    def run(*arguments, **options):
        if fault == "lie":
            return kernel(*arguments, **options) * 2
        jax.debug.callback(strike)  # When the program runs, as on a device, and not while it is traced.
        return kernel(*arguments, **options)

    return run
