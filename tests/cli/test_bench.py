import json
import math
import os

import pytest

from pagedmoe.cli.main import main
from pagedmoe.compare.results import read_result
from support.mock_server import DONE, delta, mock_server, piece, usage, whole_answer
from support.tiny import write_tiny_model

UNTIMED = 4  # One request warms up, and three are samples.


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "tiny", "granite")
    (tmp_path / "chat.yaml").write_text(
        "input_len: 40\noutput_len: 3\nnum_prompts: 4\nrepeats: 1\ngoodput: {ttft: 1e6}"
    )
    (tmp_path / "tune.yaml").write_text("steps: 3600\nmax_length: 16\nmean_length: 12\nmeasured_steps: 2")


def bench(server, *flags, status=0):
    command = ["bench", "--model=tiny", "--workload=chat.yaml", f"--base_url={server.url}/v1/", "--output=out.json"]
    assert main([*command, *flags]) == status
    with open("out.json") as file:
        return json.load(file)


def test_a_sweep_has_fresh_prompts_of_a_set_length_and_records_what_is_declared(capsys):
    flags = ["--request_rates=inf,200", "--repeats=2", "--platform=gpu-h100-2", "--api_key=hidden"]
    declared = ["--declare=dtype=bf16,kv_dtype=fp8,prefix_caching=true,max_num_seqs=8,mesh=tensor=2,data=1"]
    with mock_server(key="hidden") as server:
        result = bench(server, *flags, *declared)
        timed = server.bodies[UNTIMED:]
        again = bench(server, *flags)
    timed += server.bodies[2 * UNTIMED + len(timed) :]
    assert len({body["prompt"][:8] for body in timed}) == len(timed) == 32
    assert {(len(body["prompt"].encode()) + 1, body["model"], body["ignore_eos"]) for body in timed} == {
        (40, "served", True)
    }
    assert [(point["request_rate"], point["completed"]) for point in result["points"]] == [(200, 8), ("inf", 8)]
    low, high = result["points"][0]["intervals"]["output_throughput"]
    assert (
        low < result["points"][0]["output_throughput"] == pytest.approx(24 / result["points"][0]["duration"])
        and high > low
    )
    assert [result[key] for key in ("engine", "platform", "devices", "mesh")] == [
        "vllm",
        "gpu-h100-2",
        2,
        "tensor=2,data=1",
    ]
    assert [result["conditions"][key] for key in ("dtype", "kv_dtype", "prefix_caching")] == ["bfloat16", "fp8", True]
    assert (result["versions"]["vllm"], result["settings"]["max_num_seqs"]) == ("1.2.3", "8")
    assert result["samples"] == again["samples"] and [one["text"] for one in result["samples"]] == ["aaz"] * 3
    assert "Not declared: dtype, kv_dtype, prefix_caching" in capsys.readouterr().out
    assert "hidden" not in json.dumps(result)


def test_token_counts_are_the_servers():
    with mock_server(lambda body: [piece("abc"), piece("def", "stop"), usage(77, 9), DONE]) as server:
        result = bench(server)
    assert (result["points"][0]["total_input_tokens"], result["points"][0]["total_output_tokens"]) == (4 * 77, 4 * 9)
    assert "The server counted 9.0 output tokens a request, not 3." in result["notes"]


def test_a_server_without_our_extras_is_measured_without_them():
    def answer(body):
        extras = [name for name in ("ignore_eos", "stream_options") if name in body]
        return (400, f"Unknown field {extras[0]}") if extras else [piece("abcde", "stop"), DONE]

    with mock_server(answer) as server:
        result = bench(server)
    assert result["points"][0]["total_output_tokens"] == 4 * 5
    assert "The server gave no token counts, so they are the tokenizer's." in result["notes"]


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        ([piece("a")], "ended before its answer did"),
        ([piece("a"), {"error": {"message": "out of memory"}}, DONE], "out of memory"),
        ([piece("a"), piece("", "abort"), DONE], "abort"),
        ([piece("a"), '{"choices": [{"te'], "not a completion chunk"),
        ([usage(40, 0), DONE], "no tokens"),
        ((503, "overloaded"), "HTTP 503: overloaded"),
    ],
)
def test_a_stream_that_fails_midway_is_a_failure(failure, error):
    with mock_server(lambda body: failure if next(order) in (UNTIMED, UNTIMED + 1) else whole_answer(body)) as server:
        order = iter(range(100))
        (point,) = bench(server)["points"]
    assert (point["completed"], point["failed"], point["total_output_tokens"]) == (2, 2, 6)
    assert point["request_goodput"] == pytest.approx(2 / point["duration"])
    assert len(point["errors"]) == 1 and error in point["errors"][0]


def test_a_sweep_in_which_every_request_fails_is_kept_and_exits_with_an_error():
    with mock_server(lambda body: (500, "down") if len(server.bodies) > UNTIMED else whole_answer(body)) as server:
        (point,) = bench(server, "--repeats=2", status=1)["points"]
    assert (point["failed"], point["output_throughput"], point["median_ttft_ms"]) == (8, 0, None)


def test_the_notes_name_the_first_failure_a_server_that_stops_and_an_adapter():
    def answer(body):
        timed = len(server.bodies) - UNTIMED
        return (500, "down") if timed > 8 else (429, "busy") if timed == 8 else whole_answer(body)

    with mock_server(answer) as server:
        server.model["parent"] = "base"
        notes = " ".join(bench(server, "--request_rates=200,inf", "--repeats=2")["notes"])
    assert "9 of 16 requests failed. The first: HTTP 429" in notes and "nothing in the last 2 of 4 runs" in notes
    assert "went to the adapter served; --served_model_name=base leaves it out" in notes


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_counts_as_tokens_and_a_role_does_not(field):
    thought = delta(**{field: "hm"})
    events = [delta(role="assistant", content=""), 0.05, thought, thought, thought, delta("length"), usage(44, 3), DONE]
    with mock_server(lambda body: events) as server:
        result = bench(server, "--endpoint=chat")
    (point,) = result["points"]
    assert (point["completed"], point["total_output_tokens"], result["samples"][0]["text"]) == (4, 12, "hmhmhm")
    assert point["mean_ttft_ms"] >= 50


def test_the_client_holds_requests_back_to_its_concurrency(tmp_path):
    (tmp_path / "chat.yaml").write_text("input_len: 40\noutput_len: 3\nnum_prompts: 6\nrepeats: 1\nmax_concurrency: 1")
    with mock_server(lambda body: [0.01, *whole_answer(body)]) as server:
        (point,) = bench(server)["points"]
    assert (point["max_concurrent_requests"], point["completed"]) == (1, 6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "There is no workload"),
        ("--workload=chta", "neither a file nor one of the provided workloads"),
        ("--workload=chat.yaml --repeats=0", "repeats is '0'"),
        ("--workload=chat.yaml --data=x", "--data does not apply"),
        ("--workload=chat.yaml --declare=a=b", "needs --base_url"),
        ("--workload=chat.yaml --max_model_len=42", "A request has 43 tokens"),
        ("--workload=chat.yaml --prompts=absent.txt", "Cannot read the prompts"),
        ("--workload=chat.yaml --platform=tpu-v6e-8", "not the platform tpu-v6e-8"),
        ("--workload=chat.yaml --output=chat.yaml/x.json", "Cannot write in the folder"),
        ("--workload=chat.yaml --output=./chat.yaml", "a file that this command reads"),
        ("--workload=tune.yaml --data=chat.yaml --output=chat.yaml", "a file that this command reads"),
        ("--workload=chat.yaml,tune.yaml", "a process of its own"),
        ("--workload=tune.yaml --max_num_seqs=2", "does not apply to fine-tuning"),
        ("--workload=tune.yaml --base_url=URL", "cannot fine-tune"),
        ("--workload=chat.yaml --base_url=127.0.0.1", "not a server's address"),
        ("--workload=chat.yaml --base_url=URL --dtype=float32", "--declare"),
        ("--workload=chat.yaml --base_url=URL --declare=dtype", "NAME=VALUE"),
        ("--workload=chat.yaml --base_url=URL --declare=prefix_caching=maybe", "prefix_caching is 'maybe'"),
        ("--workload=chat.yaml --base_url=URL --api_key=wrong", "--api_key"),
        ("--workload=chat.yaml --base_url=URL --api_key=key --served_model_name=other", "one of served"),
        ("--workload=chat.yaml --base_url=URL --api_key=key", "nothing was measured: HTTP 400: too long"),
    ],
)
def test_a_mistake_gets_one_line(capsys, flags, message):
    with mock_server(lambda body: (400, "too long"), key="key") as server:
        assert main(["bench", "--model=tiny", *flags.replace("URL", server.url).split()]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


@pytest.mark.slow
def test_fine_tuning_is_measured_on_the_real_trainer(tmp_path):
    assert main(["bench", "--model=tiny", "--workload=tune.yaml", "--output=out.json", "--dtype=float32"]) == 0
    result = read_result(tmp_path / "out.json")
    training = result.training
    assert training.tokens_per_s * training.step_time_s == pytest.approx(2 * 12)
    assert training.hours == pytest.approx(training.step_time_s + training.compile_time_s / 3600)
    assert len(training.losses) == 3 and all(math.isfinite(loss) and loss > 0 for loss in training.losses)
    assert 0 < training.mfu < 1 and result.peak_memory_bytes > 0 and len(training.repeats) == 2
    assert (result.platform, result.devices, result.conditions.matmul_precision) == ("cpu", 1, "highest")
    assert (result.conditions.loss_mask, sorted(os.listdir())) == (
        "all",
        ["chat.yaml", "out.json", "tiny", "tune.yaml"],
    )
