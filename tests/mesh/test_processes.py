"""Two real processes on loopback, each with two CPU devices."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import jax
import numpy as np
import pytest
import safetensors.numpy

from pagedmoe.cli.main import main
from pagedmoe.common import checksums
from pagedmoe.common.cache import cache_folder
from pagedmoe.models.lora import run_folder
from pagedmoe.serve import LLM, SamplingParams
from support import meshes
from support.adapters import write_tiny_adapter
from support.serving import API_KEY, Server
from support.tiny import tiny_model, write_checkpoint

pytestmark = pytest.mark.slow

HEARTBEAT = 10
PATIENCE = 600  # Only a hang takes this long.


@contextlib.contextmanager
def job(folder, arguments, second=(), first=()):
    """The two processes, and their logs. Each has its own flags too, and prints to `INDEX.out`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-P", "-m", "pagedmoe.cli.main", *arguments]
    command += [f"--coordinator={address}", "--num_processes=2", f"--heartbeat_timeout={HEARTBEAT}"]
    logs, processes = [folder / f"{index}.log" for index in range(2)], []
    try:
        for index, log in enumerate(logs):
            with log.open("w") as file, log.with_suffix(".out").open("w") as out:
                own = [*command, f"--process_id={index}", *(second if index else first)]
                processes.append(
                    subprocess.Popen(
                        own,
                        stdin=subprocess.PIPE,
                        stdout=out,
                        stderr=file,
                        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
                    )
                )
        yield processes, logs
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def wait_until(condition, processes, logs):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert processes[0].poll() is None and time.monotonic() < deadline, [log.read_text() for log in logs]
        time.sleep(0.02)


def statuses(processes):
    return [process.wait(PATIENCE) for process in processes]


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return meshes.write_wide_granite(tmp_path_factory.mktemp("granite"))


@pytest.fixture
def finetune(granite, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(f"{json.dumps({'prompt': f'{n} + {n}', 'completion': f'{2 * n}.'})}\n" for n in range(9)))
    flags = "--dtype=float32 --max_length=32 --steps=2000 --batch_size=4 --learning_rate=0.01 --lora_dropout=0.1"
    paths = f"--model={granite}", f"--data={data}", f"--eval_data={data}", "--eval_answers=0"
    return lambda name, *more: ["finetune", *paths, f"--output_dir={tmp_path / name}", *flags.split(), *more]


def logged(run, key):
    entries = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return [entry[key] for entry in entries if key in entry]


def test_a_job_that_loses_a_process_ends_and_resumes_on_other_meshes(finetune, tmp_path):
    run, paged = tmp_path / "run", ("--mesh=expert=2,tensor=2", "--resident_experts=0.5")
    with job(tmp_path, finetune("run", *paged, "--checkpoint_every=2")) as (processes, logs):
        wait_until((run / "checkpoints/2").exists, processes, logs)
        processes[1].kill()
        assert processes[0].wait(PATIENCE) != 0
    saved = int(run_folder.last_checkpoint(run_folder.run_path(str(run))).name)
    answering = "--eval_answers=2", "--max_tokens=2"
    with job(tmp_path, finetune("run", "--mesh=fsdp=4", f"--stop_after={saved + 2}", *answering)) as (processes, logs):
        assert statuses(processes) == [0, 0], [log.read_text() for log in logs]
        assert f"from step {saved}" in logs[0].read_text() and "4 devices in 2 processes" in logs[0].read_text()
    assert len(logged(run, "eval_exact_match")) == 1
    for name in ("run", "alone"):  # On this process's one device.
        assert main(finetune(name, f"--stop_after={saved + 3}")) == 0

    np.testing.assert_allclose(logged(run, "loss"), logged(tmp_path / "alone", "loss"), atol=1e-4)
    evaluations = [logged(tmp_path / name, "eval_loss") for name in ("run", "alone")]
    np.testing.assert_allclose(evaluations[0][::2], evaluations[1], atol=1e-4)
    ours, alone = (
        run_folder.read_arrays(run_folder.run_path(str(Path(folder, f"checkpoints/{saved + 3}"))), run_folder.ADAPTER)
        for folder in (run, tmp_path / "alone")
    )
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), ours, alone)


def test_processes_with_different_flags_are_refused(finetune, tmp_path):
    with job(tmp_path, finetune("run"), second=["--seed=3"]) as (processes, logs):
        assert all(statuses(processes))
    assert "Process 0 has --seed 0, but process 1 has 3" in "".join(log.read_text() for log in logs)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("stale", ["weights", "n-grams", "an adapter a", "an --adapter"])
def test_so_is_one_with_another_copy_of_the_model_or_an_adapter(finetune, tmp_path, stale):
    config, tensors = tiny_model("qwen4_moe" if stale == "n-grams" else "llama")
    changed = {name: 2 * x for name, x in tensors.items() if "ngram_embedding" in name or stale != "n-grams"}
    model = write_checkpoint(tmp_path / "model", config, tensors)
    other = write_checkpoint(tmp_path / "other", config, tensors | changed)
    generate = ["generate", "--prompt=a"], ["--max_tokens=2"], [f"--model={other}"]  # The first one sets that.
    adapters = [write_tiny_adapter(tmp_path / f"adapter{seed}", "llama", seed) for seed in (0, 1)]
    arguments, first, second = {
        "weights": generate,
        "n-grams": generate,
        "an adapter a": (["serve", "--port=0"], *([f"--adapter=a={adapter}"] for adapter in adapters)),
        "an --adapter": (finetune("run"), [f"--adapter={adapters[0]}"], []),
    }[stale]
    with job(tmp_path, [*arguments, f"--model={model}"], second, first) as (processes, logs):
        assert all(statuses(processes))
    assert f"Process 0 has {stale} with the checksum" in "".join(log.read_text() for log in logs)


def test_ctrl_c_in_one_process_stops_all_with_its_status_and_they_print_only_results(finetune, tmp_path):
    with job(tmp_path, finetune("run", "--mesh=data=4", "--eval_every=0")) as (processes, logs):
        wait_until(lambda: "step 1/" in logs[0].read_text(), processes, logs)
        processes[1].send_signal(signal.SIGINT)
        assert statuses(processes) == [130, 130], [log.read_text() for log in logs]
    (line,) = "".join(log.with_suffix(".out").read_text() for log in logs).splitlines()
    assert line.startswith("Stopped at step")


@pytest.mark.parametrize("lost", [0, 1])
def test_a_process_that_only_waits_for_another_ends_when_that_dies(granite, tmp_path, lost):
    """Process 0 waits for its prompt, and process 1 for process 0, so no collective can tell of the death."""
    arguments = ["generate", f"--model={granite}", "--prompt=-"]
    with job(tmp_path, arguments) as (processes, logs):
        wait_until(lambda: all("has joined" in log.read_text() for log in logs), processes, logs)
        processes[lost].kill()
        assert processes[1 - lost].wait(PATIENCE) != 0


@pytest.mark.parametrize(("stop", "ends"), [(signal.SIGTERM, [0, 0]), (signal.SIGINT, [130, 0])])
def test_a_server_of_two_processes_answers_like_one_and_ends_as_one(granite, tmp_path, stop, ends):
    flags = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 4, "dtype": "float32"}
    arguments = ["serve", f"--model={granite}", "--port=0", f"--api_key={API_KEY}", "--mesh=expert=2,tensor=2"]
    arguments += ["--resident_experts=0.5", *(f"--{name}={value}" for name, value in flags.items())]
    with job(tmp_path, arguments) as (processes, logs):
        server = Server(processes[0], logs[0])
        prompts, own = ["a b", "hello there", "12 + 30"], {"seed": 5, "max_tokens": 8, "frequency_penalty": 0.5}
        request = {"prompt": prompts, "logprobs": 0, "echo": True, "min_tokens": 8, "temperature": 1}
        with server.client, server.http:
            choices = server.http.post("/v1/completions", json=request | own).json()["choices"]
        for process in reversed(processes):  # As a cluster's scheduler or a terminal stops a job.
            process.send_signal(stop)
        assert statuses(processes) == ends, [log.read_text() for log in logs]
    expected = LLM(granite, **flags).generate(prompts, SamplingParams(min_tokens=8, prompt_logprobs=0, **own))
    for choice, completion in zip(choices, expected, strict=True):
        scores = [token.logprob for token in [*completion.prompt_tokens, *completion.tokens]]
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], scores, atol=1e-4)


def test_a_job_begins_with_what_the_policy_learnt_on_every_device_in_the_one_before(granite, tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (cache / "kernels").symlink_to(kernels)  # They take long to build.
    monkeypatch.setenv("PAGEDMOE_CACHE", str(cache))
    flags = "--prompt=a --max_tokens=1 --mesh=expert=4 --resident_experts=0.5 --host_memory=1 --dtype=float32"

    def tokens_remembered_after_a_job():
        """By each layer of each device."""
        with job(tmp_path, ["generate", f"--model={granite}", *flags.split()]) as (processes, logs):
            assert statuses(processes) == [0, 0], [log.read_text() for log in logs]
        (file,) = (cache / "policies").iterdir()
        scores = safetensors.numpy.load(checksums.unsealed(file.read_bytes()))["0"]
        return scores.any(-1).sum(-1)

    first = tokens_remembered_after_a_job()
    assert first.size == 4 * tiny_model("granite")[0]["num_hidden_layers"] and first.all()
    np.testing.assert_array_equal(tokens_remembered_after_a_job(), 2 * first)


def test_each_process_pages_its_own_experts_from_disk_and_one_that_cannot_read_ends_the_job(granite, tmp_path):
    flags = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 1, "dtype": "float32"}
    arguments = ["serve", "--port=0", f"--api_key={API_KEY}", "--mesh=expert=4", "--resident_experts=0.5"]
    arguments += ["--host_memory=1", *(f"--{name}={value}" for name, value in flags.items())]
    copy = shutil.copytree(granite, tmp_path / "copy")
    with job(tmp_path, arguments, [f"--model={copy}"], [f"--model={granite}"]) as (processes, logs):
        server, request = Server(processes[0], logs[0]), {"logprobs": 0, "temperature": 0, "max_tokens": 6}
        with server.client, server.http:
            (choice,) = server.http.post("/v1/completions", json=request | {"prompt": "hello"}).json()["choices"]
            os.truncate(copy / "model.safetensors", 1000)
            with contextlib.suppress(httpx2.TransportError):
                assert server.http.post("/v1/completions", json=request | {"prompt": "12 + 30"}).status_code == 500
        assert processes[1].wait(PATIENCE) == 1 and processes[0].wait(PATIENCE) != 0
    assert "on disk" in logs[0].read_text() and f"{copy}/model.safetensors" in logs[1].read_text()
    (expected,) = LLM(granite, **flags).generate(["hello"], SamplingParams(temperature=0, max_tokens=6))
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], [x.logprob for x in expected.tokens], atol=1e-4)
