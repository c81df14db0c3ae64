"""Errors, limits, metrics, disconnects, failure and shutdown."""

import asyncio
import json
import random
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import psutil
import pytest

from pagedmoe.cli.main import main
from pagedmoe.models.weights.source import open_model
from pagedmoe.serve.engine import Engine
from pagedmoe.serve.http.app import create_app
from pagedmoe.serve.http.completions import prepare_completion
from pagedmoe.serve.http.protocol import CompletionRequest
from pagedmoe.serve.http.service import ServerOptions, Service
from support.serving import API_KEY, SETTINGS, running_server, write_chat_model

# The client marks its completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BASE = {CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}, TEXT: {"prompt": "Hi"}}
ENDLESS = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
# Each level takes some of the grammar compiler's stack.
LINKS = {f"n{n}": {"type": "array", "items": {"$ref": f"#/$defs/n{n + 1}"}} for n in range(5000)}
CHAIN = {"$ref": "#/$defs/n0", "$defs": LINKS | {"n5000": {"type": "null"}}}
BAD = [
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
    (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "wizard"),
    (CHAT, {"messages": [{"role": "user", "content": 3}]}, "messages.0.content"),
    (
        CHAT,
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
        "JSON",
    ),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"tool_choice": "required"}, "there are no tools"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "not in tools"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools.0.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
    (CHAT, {"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    (CHAT, {"guided_json": "{"}, "Cannot read"),
    (CHAT, {"guided_regex": "(a"}, "cannot be enforced"),
    (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "more than one"),
    (CHAT, {"documents": [{"text": "a"}]}, "documents"),
    (CHAT, {"bad_words": ["no"]}, "bad_words is not supported"),
    (CHAT, {"cache_salt": "mine"}, "cache_salt is not supported"),
    (CHAT, {"response_format": {"type": "json_object", "schema": {"type": "array"}}}, "schema is not supported"),
    (CHAT, {"guided_regex": "[x&&y]"}, "no text fits it"),
    (CHAT, {"guided_choice": [str(n) for n in range(20_000)]}, "at most 10000 items"),
    (CHAT, {"guided_json": CHAIN}, "nests too deeply"),
    (TEXT, {"best_of": 2}, "best_of is not supported"),
    (TEXT, {"suffix": "end"}, "suffix is not supported"),
    (TEXT, {"max_completion_tokens": 2}, "max_completion_tokens is not supported"),
    (TEXT, {"prompt": [1] * 300_000 + [None]}, "prompt.300000"),
    (TEXT, {"prompt": [2**70]}, str(2**70)),
    (TEXT, {"stop_token_ids": [1] * 50_000, "n": 128}, "at most 1024 items"),
    (TEXT, {"max_tokens": 10**400, "min_tokens": -1}, "min_tokens"),
    (TEXT, {"prompt": None}, "prompt"),
    (TEXT, {"prompt": []}, "empty"),
    (TEXT, {"prompt": ["a", 1]}, "prompt"),
    (TEXT, {"prompt": [272]}, "272"),
    (TEXT, {"prompt": [[1], [-1]], "echo": True}, "-1"),
    (TEXT, {"prompt": "a" * 2070, "stream": True}, "maximum context length is 2080"),
    (TEXT, {"prompt": "a" * 100_000}, "more than twice"),
    (TEXT, {"prompt": ["a"] * 3, "n": 128}, "split it"),
    (TEXT, {"n": 129}, "n: "),
    (TEXT, {"temperature": -1}, "temperature"),
    (TEXT, {"top_p": float("nan")}, "top_p"),
    (TEXT, {"max_tokens": -1}, "max_tokens"),
    (TEXT, {"logit_bias": {"999": 1}}, "999"),
    (TEXT, {"stop": [""]}, "empty"),
    (TEXT, {"stop": "a" * 257}, "stop"),
    (TEXT, {"prompt": "\ud800"}, "Invalid JSON"),
    ("/tokenize", {}, "prompt or messages"),
    ("/detokenize", {"tokens": [-1]}, "-1"),
]


def post(server, path, fields):
    return server.http.post(path, content=json.dumps(BASE.get(path, {}) | fields))


def refusal(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and "\n" not in error["message"]
    return response.status_code, error["message"]


def send_and_hold(server, fields, path=TEXT):
    """An open connection that has sent a request and reads nothing."""
    url, body = httpx2.URL(server.url), json.dumps(fields)
    connection = socket.create_connection((url.host, url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize(("path", "fields", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_a_bad_request_gets_a_400_that_names_the_cause(server, path, fields, cause):
    status, message = refusal(post(server, path, fields))
    assert status == 400 and cause in message


def test_options_that_ask_for_nothing_are_accepted(server):
    neutral = {
        "best_of": 1,
        "suffix": None,
        "use_beam_search": False,
        "user": "me",
        "stop": None,
        "length_penalty": 1.0,
    }
    assert post(server, TEXT, neutral).status_code == 200
    assert post(server, CHAT, {"store": False, "tools": [], "audio": None, "modalities": ["text"]}).status_code == 200


def test_a_field_that_cannot_change_the_answer_is_ignored_and_logged_once(server):
    plain = {"temperature": 0, "tools": [TOOL], "return_token_ids": True}
    extra = {"store": True, "verbosity": "low", "cache_prompt": True, "keep_alive": "5m", "new\nline": 1, "user": "me"}
    extra |= {"tools": [TOOL | {"cache_control": {"type": "ephemeral"}}]}
    choices = [post(server, CHAT, plain | fields).json()["choices"] for fields in ({}, extra, extra)]
    assert choices[0] == choices[1] == choices[2]
    names = ["store", "verbosity", "cache_prompt", "keep_alive", "new\nline", "cache_control", "user"]
    assert [server.log.read_text().count(f"the field {name!r}") for name in names] == [1] * 6 + [0]


def test_a_grammar_that_turns_costly_midway_fails_only_its_own_request(server):
    # After the first letter, the rest is forced, and llguidance spells all of it out.
    fields = {"guided_regex": "[xy]((z{999}){999}){99}", "n": 2}
    with ThreadPoolExecutor(1) as client:
        costly = client.submit(post, server, TEXT, fields)
        assert post(server, TEXT, {"guided_regex": "a{3}"}).json()["choices"][0]["text"] == "aaa"
        status, message = refusal(costly.result())
    assert status == 400 and "cannot be enforced" in message


def test_a_request_for_many_answers_does_not_keep_a_later_one_waiting_for_all(server):
    before = server.wait_for(running=False)
    with send_and_hold(server, ENDLESS | {"prompt": ["a"] * 4, "n": 64, "max_tokens": 14}):
        server.wait_for(running=True)
        assert post(server, TEXT, {"max_tokens": 1}).status_code == 200
        assert server.metrics()["vllm:num_requests_waiting"] > 0
    assert (
        server.wait_for(running=False)["vllm:request_success_total/abort"] > before["vllm:request_success_total/abort"]
    )


def test_answers_with_a_bias_join_a_few_at_a_time_and_all_end(server):
    before = server.wait_for(running=False)["pagedmoe:steps_total"]
    choices = post(server, TEXT, {"prompt": [1], "n": 14, "max_tokens": 1, "logit_bias": {97: 100}}).json()["choices"]
    assert [choice["text"] for choice in choices] == ["a"] * 14
    assert server.metrics()["pagedmoe:steps_total"] - before >= 4  # One step has room for them all.


def test_other_errors_have_their_status(server):
    assert refusal(server.http.post(TEXT, content="{"))[0] == 400
    assert refusal(server.http.post(TEXT, content="[]"))[0] == 400
    assert refusal(server.http.post("/v1/embeddings"))[0] == 404
    assert refusal(server.http.get(TEXT))[0] == 405
    assert refusal(post(server, TEXT, {"prompt": "a" * 2**20}))[0] == 413


def test_the_key_guards_all_but_health_and_metrics(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with httpx2.Client(base_url=server.url) as keyless:
        assert [keyless.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
        assert keyless.post("/tokenize", json={"prompt": "a"}).status_code == 401
        for origin, status in {"http://page": 200, "http://other": 400}.items():
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert keyless.options(CHAT, headers=headers).status_code == status


def test_probes_and_the_version(server, capsys):
    with httpx2.Client(base_url=server.url) as keyless:
        assert [keyless.request(method, "/ping").status_code for method in ("GET", "POST")] == [200, 200]
        for path in ("responses", "messages", "messages/count_tokens", "load_lora_adapter", "unload_lora_adapter"):
            assert keyless.post(f"/v1/{path}", headers={"x-api-key": "wrong"}).status_code == 401
            assert server.http.post(f"/v1/{path}", content=" " * 2**20 + "{}").status_code == 413
        assert [keyless.request(method, "/v1/responses/a").status_code for method in ("GET", "DELETE")] == [401, 401]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"pagedmoe {server.http.get('/version').json()['version']}\n"
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        status, message = refusal(post(server, path, {"lora_name": "a", "lora_path": "a"}))
        assert status == 403 and "--adapter_dir" in message


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(server):
    assert f"{server.url}/v1 " in server.log.read_text()
    assert "2080 of the model's 4096 tokens, as --max_model_len says" in server.log.read_text()
    server.wait_for(running=False)
    start, fields = (
        len(server.log.read_text()),
        {"prompt": "A private matter, told", "max_tokens": 3, "ignore_eos": True},
    )
    for _ in range(2):
        post(server, TEXT, fields)
    post(server, TEXT, fields | {"temperature": "private"})
    server.http.get("/health")
    with send_and_hold(server, ENDLESS):
        server.wait_for(running=True)
    server.wait_for(running=False)
    server.http.get("/a%0A%1Bb?private")
    while " 404 " not in (log := server.log.read_text()[start:]):
        time.sleep(0.02)
    done = rf"POST {TEXT} 200 model=tiny prompt=23 cached=%d generated=3 finish=length queued=\S+s first_token=\S+s"
    expected = done % 0, done % 16, f"POST {TEXT} 400", f"POST {TEXT} 499 .* finish=abort.*", "GET /a%0A%1Bb 404"
    for line, pattern in zip(log.splitlines(), expected, strict=True):
        assert re.fullmatch(rf"[\d-]+ [\d:]+ {pattern} total=\d+\.\d+s", line)


def test_metrics_count_what_the_client_saw(server):
    before = server.wait_for(running=False)
    usages = [post(server, TEXT, {"prompt": "m" * 40, "logit_bias": {97: 100}}).json()["usage"] for _ in range(2)]
    after = server.wait_for(running=False)
    added = {name: after[name] - before[name] for name in after}
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]
    expected = {
        "vllm:prompt_tokens_total": 82,
        "vllm:generation_tokens_total": 32,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:request_success_total/length": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 30,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:request_prompt_tokens_sum": 82,
        "vllm:request_max_num_generation_tokens_sum": 32,
        "vllm:iteration_tokens_total_sum": 82 - 32 + 30,
    }
    assert {name: added[name] for name in expected} == expected
    assert added["pagedmoe:expert_hits_total"] > 0
    assert added["pagedmoe:expert_copied_bytes_total"] == added["pagedmoe:expert_misses_total"] * 3 * 12 * 32 * 4 > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_the_request_and_frees_its_pages(server, stream):
    before = server.wait_for(running=False)
    with send_and_hold(server, ENDLESS | {"stream": stream, "n": 16}):
        server.wait_for(running=True)
    after = server.wait_for(running=False)
    assert after["vllm:request_success_total/abort"] - before["vllm:request_success_total/abort"] == 16
    assert after["vllm:kv_cache_usage_perc"] == 0


def test_a_full_queue_refuses_with_429_and_recovers(server):
    server.wait_for(running=False)
    with send_and_hold(server, ENDLESS | {"prompt": ["a"] * 5, "n": 64}):  # The batch of 64, and 256 more.
        server.wait_for(running=True)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model="tiny", prompt="a")
    server.wait_for(running=False)
    assert post(server, TEXT, {}).status_code == 200


def test_no_feature_and_no_length_compiles_after_start_up(server):
    features = {"echo": True, "logprobs": 5, "presence_penalty": 1, "top_p": 0.5, "guided_regex": "a+", "max_tokens": 2}
    for length in (1, 3, 9, 40, 300):
        assert post(server, TEXT, features | {"prompt": [7] * length}).status_code == 200
    assert server.compilations() == server.compiled_at_start > 0


@pytest.mark.slow
def test_sigterm_lets_open_requests_finish(chat_model, tmp_path):
    with running_server(tmp_path / "log", model=chat_model, **SETTINGS) as server:
        options = {"max_tokens": 400, "logit_bias": {97: 100}, "stream": True}
        stream = server.client.completions.create(model=str(chat_model), prompt="a", **options)
        server.process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].text for chunk in stream) == "a" * 400
        assert server.process.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "signals"), [(0.5, 1), (600, 2)])
def test_clients_that_stall_cannot_keep_the_server_from_stopping(chat_model, tmp_path, seconds, signals):
    flags = SETTINGS | {"shutdown_seconds": seconds, "request_cpu_seconds": 30, "request_memory": "1GiB"}
    with running_server(tmp_path / "log", model=chat_model, **flags) as server:
        url, endless = httpx2.URL(server.url), ENDLESS | {"stream": True, "n": 16}
        unread = send_and_hold(server, {"prompt": "\0" * 10**6, "return_token_strs": True}, "/tokenize")
        with unread, socket.create_connection((url.host, url.port)) as halfway:
            assert unread.recv(12) == b"HTTP/1.1 200"  # The rest is more than the sockets hold.
            head = f"POST {TEXT} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: 9"
            halfway.sendall(f"{head}\r\n\r\n{{".encode())
            with server.http.stream("POST", TEXT, json=endless) as reading:
                workers = psutil.Process(server.process.pid).children(recursive=True)
                for _ in range(signals):
                    server.process.send_signal(signal.SIGTERM)
                    while "Stopping" not in server.log.read_text():
                        time.sleep(0.02)
                assert b"The server is stopping" in reading.read()
            assert server.process.wait(60) in (0, 128 + signal.SIGTERM)[:signals]
        assert "Cutting off 3" in server.log.read_text() and "Traceback" not in server.log.read_text()
        assert workers and not psutil.wait_procs(workers, 10)[1]


def test_a_taken_port_is_refused_before_the_model_is_read(server, capsys):
    assert main(["serve", "--model=/missing", f"--port={httpx2.URL(server.url).port}"]) == 1
    assert "choose another --host or --port" in capsys.readouterr().err


def test_a_dead_engine_fails_its_requests_and_the_health_check(engine, chat_model):
    doomed = Engine(engine.model, engine.tokenizer)
    doomed.step = lambda: 1 / 0 if len(doomed.scheduler.waiting) == 2 else None
    service = Service(doomed, open_model(str(chat_model)), ServerOptions())

    async def run():
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(create_app(service)), base_url="http://app"
        ) as http:
            assert (await http.get("/health")).status_code == 200
            service.thread.start()
            waiting = [http.post(TEXT, json={"prompt": "a", "stream": stream}) for stream in (False, True)]
            responses = [
                *await asyncio.gather(*waiting),
                await http.get("/health"),
                await http.post(TEXT, json=BASE[TEXT]),
            ]
            return [refusal(response)[0] for response in responses]

    try:
        assert asyncio.run(run()) == [500, 500, 503, 503]
    finally:
        service.thread.stop()


def test_generation_config_gives_defaults_that_a_request_overrides(engine, tmp_path):
    folder = write_chat_model(tmp_path)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "do_sample": true}')
    for enabled, temperature in {True: 0.6, False: 1}.items():
        service = Service(engine, open_model(str(folder)), ServerOptions(generation_config=enabled))
        order, _ = asyncio.run(service.read(CompletionRequest, prepare_completion, b'{"prompt": "a", "top_k": -1}'))
        params = order.params
        assert (params.temperature, params.top_k) == (temperature, -1)


@pytest.mark.slow
def test_a_soak_leaks_no_page_keeps_memory_flat_and_compiles_nothing(server):
    def one(seed):
        draw = random.Random(seed)
        kind, text = draw.random(), "shared start " * draw.randrange(8) + draw.randbytes(draw.randrange(1, 16)).hex()
        fields = {"max_tokens": draw.randrange(1, 12), "stream": draw.random() < 0.5, "n": draw.choice([1, 1, 2])}
        fields |= draw.choice([{}, {"top_p": 0.9}, {"frequency_penalty": 1}, {"guided_json": {"type": "object"}}])
        if kind < 0.1:
            assert post(server, *draw.choice(BAD)[:2]).status_code == 400
        elif kind < 0.25:
            with send_and_hold(server, ENDLESS | {"stream": fields["stream"]}) as connection:
                if fields["stream"]:
                    connection.recv(1)
        else:
            chat = {"messages": [{"role": "user", "content": text}], "tools": [TOOL] * (kind < 0.3)}
            request = (CHAT, chat) if kind < 0.6 else (TEXT, {"prompt": text, "echo": kind < 0.7, "logprobs": 2})
            response = post(server, request[0], fields | request[1])
            assert response.status_code == 200 and '"error":' not in response.text

    resident = []
    with ThreadPoolExecutor(32) as clients:
        for start in range(0, 2000, 500):
            list(clients.map(one, range(start, start + 500)))
            assert server.wait_for(running=False)["vllm:kv_cache_usage_perc"] == 0
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
    print("resident MiB:", [round(size / 2**20, 1) for size in resident])
    assert resident[-1] - resident[0] < 16 * 2**20
    assert server.compilations() == server.compiled_at_start
