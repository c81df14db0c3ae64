"""The peer's side of recurrence_training.py: what Triton compiles for flash-linear-attention's gated delta rule.

    pip install torch==2.13.0 triton==3.9.0 fla-core==0.6.2 packaging      in an environment of its own
    python benchmarks/recurrence_fla.py

It needs no GPU. The library is told that it has an H100, and each launch only compiles. Its autotuner would choose
among several tilings by timing them, so every one that fits is compiled.
"""

import collections
import re
import subprocess
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction

KEY_HEADS, VALUE_HEADS, SIZE, TOKENS, STREAMS = 16, 32, 128, 2048, 16
SHARED_BYTES = 232448

built: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)  # Registers and stack bytes, by kernel.
launches: list[str] = []


def pretend_h100() -> None:
    properties = {"multiprocessor_count": 132, "max_shared_mem": SHARED_BYTES}
    driver = mock.Mock(utils=SimpleNamespace(get_device_properties=lambda _: properties))
    driver.get_current_target.return_value, driver.get_current_device.return_value = GPUTarget("cuda", 90, 32), 0
    triton.runtime.driver.set_active(driver)
    torch.cuda.get_device_name, torch.cuda.get_device_capability = lambda *_: "NVIDIA H100", lambda *_: (9, 0)
    torch.cuda.device_count = lambda: 1
    launch = JITFunction.run

    def compile_one(self: JITFunction, *arguments: Any, **options: Any) -> None:
        kernel = launch(self, *arguments, **options | {"warmup": True})
        launches.append(kernel.name)
        if kernel.metadata.shared <= SHARED_BYTES:
            (cubin,) = (path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
            ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
            built[kernel.name].append((int(registers), int(stack)))

    def compile_all(self: Autotuner, *arguments: Any, **options: Any) -> None:
        self.nargs, before = dict(zip(self.arg_names, arguments, strict=False)), len(launches)
        for config in self.prune_configs(options):
            self.fn.run(*arguments, **options, **config.all_kwargs())
        del launches[before + 1 :]

    JITFunction.run = compile_one
    for kind in (Autotuner, *Autotuner.__subclasses__()):
        kind.run = compile_all


def heads(sequences: int, tokens: int) -> list[torch.Tensor]:
    """q, k, v, the log-decays and the strengths."""
    vectors = [torch.zeros(sequences, tokens, count, SIZE).bfloat16() for count in (KEY_HEADS, KEY_HEADS, VALUE_HEADS)]
    return [*vectors, *(torch.zeros(sequences, tokens, VALUE_HEADS) for _ in range(2))]


def report(label: str, job: Callable[[], Any]) -> None:
    built.clear()
    launches.clear()
    job()
    print(f"{label}: {len(launches)} launches of Triton's kernels")
    for name, figures in built.items():
        registers, stacks = (f"{min(each)} to {max(each)}" for each in zip(*figures, strict=True))
        print(f"  {name}: {len(figures)} tilings, {registers} registers, {stacks} bytes of stack", flush=True)


def main() -> None:
    pretend_h100()
    from fla.ops import gated_delta_rule as peer  # It looks at the device as it is imported.

    def decode() -> None:
        state = torch.zeros(STREAMS, VALUE_HEADS, SIZE, SIZE)
        q, k, v, g, beta = heads(STREAMS, 1)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        peer.fused_recurrent_gated_delta_rule(q, k, v, g=g, beta=beta, **options)

    def train() -> None:
        inputs = [x.requires_grad_() for x in heads(1, TOKENS)]
        out, _ = peer.chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)
        out.backward(torch.zeros_like(out))

    report(f"Decode of {STREAMS} streams", decode)
    report(f"Both passes of {TOKENS} tokens", train)


if __name__ == "__main__":
    main()
