"""Reads published runs. Where a source does not state its method, that of its benchmark's scripts is assumed."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_MODELS = {
    "qwen3-235b": "qwen3-235b-a22b",
    "qwen3.5-397b": "qwen3.5-397b-a17b",
    "deepseek": "deepseek-v3",  # R1 has its shapes, and most of its rows stand under both names.
    "gemma4-26b": "gemma4-26b-a4b",
    "llama3.1-8b": "llama-3.1-8b",
    "llama3.1-70b": "llama-3.1-70b",
    "llama3.1-405b": "llama-3.1-405b",
    "llama2-70b": "llama-2-70b",
} | {
    name: name
    for name in (
        *("qwen3-8b", "qwen3-32b", "qwen3-30b-a3b", "llama-3.1-8b", "glm-4.5-air", "gpt-oss-120b", "gemma4-31b"),
        *("mistral-7b", "mixtral-8x7b", "mixtral-8x22b"),
    )
}
_HOST_GPUS = 8
_TPUS = {"trillium": "tpu-v6e-8", "v5p": "tpu-v5p-8", "ironwood": "tpu-v7x-4"}
_LOGGED_STEP = re.compile(r"seconds: ([\d.]+),.*Tokens/s/device: ([\d.]+), total_weights: (\d+)")
_LENGTH_4096 = ("llama-2-70b", "mixtral-8x7b", "mixtral-8x22b")  # MaxText's other recipes on v6e and v5p have 8,192.


class ServingRun(NamedTuple):
    """A client keeps `concurrency` requests open until it has sent `rounds` times as many."""

    model: str
    precision: str
    engine: str
    platform: str
    devices: int
    mesh: str
    flags: tuple[tuple[str, Any], ...]
    input_len: int
    output_len: int
    concurrency: int
    rounds: int
    shortest: float  # Lengths are drawn from this share of the stated ones upward.
    measured: tuple[tuple[str, float], ...]  # By the field of a `Point`.
    mixed: bool = False  # An SGLang that puts prompts in the steps of running answers, as vLLM does.
    runs_ahead: bool = True  # vLLM has done so since 0.14.
    polls_every: int = 0  # Steps. An SGLang with --scheduler-recv-interval looks for new requests only that often.


class TrainingRun(NamedTuple):
    model: str
    platform: str
    devices: int
    batch_size: int
    length: int
    measured: tuple[tuple[str, float], ...]
    engine: str = "maxtext"


def _model(name: str) -> str | None:
    return next((model for part, model in _MODELS.items() if part in name.lower()), None)


def gpu_runs(path: Path, left_out: Counter[str]) -> Iterator[ServingRun]:
    """From aiconfigurator's `silicon_sample.csv`. The throughput follows from the concurrency and the latencies."""
    seen = set()
    for row in csv.DictReader(path.read_text().splitlines()):
        tensor, moe_tensor, moe_expert = (max(int(row[f"{x}_size"]), 1) for x in ("tp", "moe_tp", "moe_ep"))
        devices, model = max(tensor, moe_tensor * moe_expert), _model(row["model"])
        key = model, *(value for name, value in row.items() if name not in ("model", "engine_version"))
        reasons = {
            "a duplicate": key in seen,
            "another engine": row["engine"] not in ("vllm", "sglang"),
            "a family that we lack": model is None,
            "several hosts": devices > _HOST_GPUS,
        }
        seen.add(key)
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            left_out[reason] += 1
            continue
        prompt, answer, concurrency = (int(row[name]) for name in ("input_len", "output_len", "concurrency"))
        # Only InferenceX's rows have this column. It varies the lengths, and gives a B200 an fp8 cache.
        inferencex, gpu = bool(row["attention_dp_size"]), row["gpu"].removesuffix("_sxm")
        shortest, ttft, tpot = 0.8 if inferencex else 1.0, float(row["ttft_ms"]), float(row["tpot_ms"])
        mean_answer = answer * (1 + shortest) / 2
        throughput = 1000 * concurrency * mean_answer / (ttft + (mean_answer - 1) * tpot)
        measured = ("mean_tpot_ms", tpot), ("mean_ttft_ms", ttft), ("stream_throughput", throughput)
        flags: dict[str, Any] = {"kv_dtype": "fp8"} if gpu == "b200" else {}
        if row["engine"] == "vllm" and not inferencex:  # One prompt in a step, as aiconfigurator models these runs.
            flags["max_num_batched_tokens"] = -(-(concurrency + prompt) // 128) * 128
        polls = inferencex and (row["engine"], gpu) == ("sglang", "b200")  # As in its scripts for DeepSeek.
        if polls and model == "deepseek-v3":
            flags["max_num_seqs"] = 256 if row["precision"] == "fp4" else 128
        yield ServingRun(
            *(str(model), row["precision"], row["engine"], f"gpu-{gpu}-1", devices),
            *(f"tensor={tensor},expert={devices // tensor}", tuple(flags.items())),
            *(prompt, answer, concurrency, 10, shortest, measured),
            mixed=row["engine_version"] == "0.5.6.post2",  # aiconfigurator's own runs have --enable-mixed-chunk.
            runs_ahead=not row["engine_version"].startswith(("0.11", "0.12")),
            polls_every=polls * (30 if concurrency >= 16 else 10),
        )


def tpu_runs(path: Path) -> Iterator[ServingRun]:
    """From sglang-jax's docs. Each row of a v6e is two runs, of which one has answers of a single token."""
    for row in csv.DictReader(path.read_text().splitlines()):
        engine, devices = row["engine"].removesuffix("-jax"), int(row["parallelism"].split(",")[0].split("=")[1])
        flags = (("device_memory", int(0.8 * 31.25 * 2**30)),) * (engine == "sglang" and row["tpu"] == "v6e-4")
        run = ServingRun(
            *(str(_model(row["model"])), "bf16", engine, f"tpu-{row['tpu']}", devices, f"tensor={devices}", flags),
            *(int(row["input_len"]), int(row["output_len"]), int(row["concurrency"]), 3, 1.0, ()),
        )
        columns = {"median_itl_ms": "itl_ms", "output_throughput": "output_tokens_per_s"}
        columns |= {name: name for name in ("mean_ttft_ms", "mean_tpot_ms")}
        yield run._replace(measured=tuple((name, float(row[key])) for name, key in columns.items() if row[key]))
        if ttft := row["prefill_only_ttft_ms"]:
            yield run._replace(output_len=1, measured=(("median_ttft_ms", float(ttft)),))


def training_runs(recipes: Path) -> Iterator[TrainingRun]:
    """MaxText's in bfloat16, from a clone of AI-Hypercomputer/tpu-recipes."""
    for line in (recipes / "training/ironwood/README.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.strip("| ").split("|")]
        if len(cells) == 8 and cells[4] == "bf16" and (model := _model(cells[0])):
            chips, batch, length = map(int, cells[1:4])
            measured = (("tokens_per_s", batch * length / float(cells[5])),)
            yield TrainingRun(model, _TPUS["ironwood"], 2 * chips, batch, length, measured)
    for path in sorted(recipes.glob("training/*/*-MaxText/**/README.md")):
        tpu, name = path.relative_to(recipes).parts[1:3]
        if (model := _model(name)) and (step := _LOGGED_STEP.search(path.read_text())):
            (seconds, rate, tokens), length = map(float, step.groups()), 4096 if model in _LENGTH_4096 else 8192
            measured = (("tokens_per_s", tokens / seconds),)
            yield TrainingRun(
                model, _TPUS[tpu], round(tokens / seconds / rate), int(tokens) // length, length, measured
            )
