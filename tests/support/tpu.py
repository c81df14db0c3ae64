"""Runs TPU kernels on the CPU."""

import contextlib
from unittest import mock

import jax
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import tpu as pltpu

from pagedmoe.kernels.backend import Backend
from support.interpreters import with_host_operands, with_numpy_callbacks

TPU = Backend("pallas-tpu", "tpu")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def interpreted(*, cores=1, dma="on_wait"):
    """Kernels that this thread traces inside run in Pallas's TPU interpreter, where memory starts as NaN.

    Fails if no kernel ran, or if any had a race.

    Args:
      cores: 2 splits the parallel axes of a grid, as a v5p does.
      dma: A copy happens as late as it may (`on_wait`) or as early (`eager`).
    """
    detectors, detector_type = [], interpreter.RaceDetectionState

    def keep_detector(**options):
        """The interpreter makes one for each kernel and keeps only the last. It raises only from JAX 0.12 on."""
        options.update({"on_race": "warn"} if "on_race" in options else {})
        detectors.append(detector_type(**options))
        return detectors[-1]

    params = pltpu.InterpretParams(
        detect_races=True, uninitialized_memory="nan", dma_execution_mode=dma, num_cores_or_threads=cores
    )
    try:
        with mock.patch.object(interpreter, "RaceDetectionState", keep_detector), with_numpy_callbacks():
            with pltpu.force_tpu_interpret_mode(params), with_host_operands():
                yield
            jax.effects_barrier()
    finally:
        pltpu.reset_tpu_interpret_mode_state()
    assert detectors, "no TPU kernel ran"
    assert not any(detector.races_found for detector in detectors), "a TPU kernel has a race"


def record_copies(monkeypatch):
    """A list that gains an item for each DMA that a kernel traced from now on starts."""
    copies, start = [], interpreter.dma_start

    def recording(*args, **options):
        copies.append(None)
        return start(*args, **options)

    monkeypatch.setattr(interpreter, "dma_start", recording)
    return copies
