"""Whole runs on a mesh whose experts stay on disk, in the process with eight devices."""

import contextlib
import json
import os
from unittest import mock

import jax
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.serve import LLM, SamplingParams
from support import meshes

MESH = "expert=2,tensor=2"
_PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)


@contextlib.contextmanager
def _failing_last_device():
    """Its rows are the last quarter of the store."""
    preadv = os.preadv

    def read(descriptor, buffers, offset):
        if 4 * offset >= 3 * os.fstat(descriptor).st_size:
            raise OSError(5, "Input/output error")
        return preadv(descriptor, buffers, offset)

    with mock.patch.object(os, "preadv", read):
        yield


def _start(folder):
    sizes = {"max_model_len": 8, "max_num_seqs": 1, "max_num_batched_tokens": 1}
    return LLM(folder, dtype="float32", mesh=MESH, resident_experts=0.25, host_memory=1, **sizes)


def decode(folder):
    """The engine's counters, and the bytes that each device has read."""
    with meshes.caching_in(folder), _start(folder) as llm:
        llm.generate([[1, 2], [3, 4]], _PARAMS)
        return llm._engine.counters, [pool.bytes_read for pool in llm._engine.model.disk_pool.pools]


def decode_with_a_failing_read(folder):
    """The policy's state in the cache and that on the devices at the start, then the error and the tokens given out."""
    with meshes.caching_in(folder), _start(folder) as llm:
        executor = llm._engine.executor
        executor._start_if_new()
        states = executor.policy_file.read(), jax.device_get(executor._state.caches.experts.policy_state)
        with _failing_last_device(), pytest.raises(UserError) as error:
            llm.generate([[1, 2], [3, 4]], _PARAMS)
        return states, str(error.value), llm._engine.counters.generated_tokens


def finetune_with_a_failing_read(folder, output):
    """The command's status, stdout and stderr."""
    (data := folder / "data.jsonl").write_text(f"{json.dumps({'prompt': '1 + 1', 'completion': '2.'})}\n" * 2)
    flags = "--dtype=float32 --max_length=32 --steps=1 --batch_size=2 --lora_targets=attention --host_memory=1"
    paths = f"--model={folder}", f"--data={data}", f"--output_dir={output}"
    with meshes.caching_in(folder), _failing_last_device():
        return meshes.command("finetune", *paths, *flags.split(), f"--mesh={MESH}", "--resident_experts=0.25")
