import gzip
import http.server
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from pagedmoe.cli.main import main
from pagedmoe.cli.prompt_file import read_prompts
from pagedmoe.serve import UserError
from support.serving import THINK, write_chat_model
from support.stepping import Stepper, load
from support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "mixtral")


def arguments(folder, *more):
    return ["generate", f"--model={folder}", "--dtype=float32", "--prompt=Hi", "--raw", "--max_tokens=6", *more]


def generate(capsys, folder, *more):
    assert main(arguments(folder, "--json", *more)) == 0
    return json.loads(capsys.readouterr().out)


def test_json_holds_the_greedy_tokens_and_the_traffic_of_decoding(folder, capsys):
    result = generate(capsys, folder, "--resident_experts=0.5")
    stepper = Stepper(load(folder))
    logits = stepper.feed([256, *b"Hi"], bucket=16)[-1]
    for token, logprob in zip(result["token_ids"], result["logprobs"], strict=True):
        assert token == logits[:260].argmax()
        assert logprob == pytest.approx(logits[token] - np.log(np.exp(logits).sum()), abs=1e-5)
        logits = stepper.feed([token])[0]
    paging = result["paging"]
    assert paging["hits"] + paging["misses"] == 5 * 2 * 2  # Decode steps, layers, experts of a token.
    assert paging["bytes_copied"] == paging["misses"] * 3 * 24 * 32 * 4 > 0
    assert result["backend"] == "xla on cpu"
    assert min(result["prefill_tokens_per_s"], result["decode_tokens_per_s"]) > 0

    assert main(arguments(folder, "--resident_experts=0.5")) == 0
    streamed = capsys.readouterr()
    assert streamed.out == result["text"] + "\n"
    assert all(words in streamed.err for words in ("tokens/s", "hit rate", "copied", "xla on cpu"))


@pytest.mark.slow
def test_a_file_of_prompts_gets_the_answers_of_single_runs_in_order(folder, capsys, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("Ho\nHi\nHu\n")
    flags = f"--model={folder}", "--dtype=float32", "--raw", "--max_tokens=6", "--resident_experts=0.5", "--json"
    assert main(["generate", f"--prompts_file={file}", *flags]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["prompt"] for row in rows] == ["Ho", "Hi", "Hu"]
    assert rows[1]["token_ids"] == generate(capsys, folder, "--resident_experts=0.5")["token_ids"]


def test_a_trace_does_not_replace_the_prompts(folder, capsys, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("Hi\n")
    (link := tmp_path / "link").symlink_to(file)
    assert main(["generate", f"--model={folder}", f"--prompts_file={file}", f"--routing_trace={link}"]) == 1
    assert "a file that this command reads" in capsys.readouterr().err and file.read_text() == "Hi\n"


def test_the_system_prompt_and_the_variables_reach_the_template(tmp_path, monkeypatch):
    rows = [{"prompt": "Hi"}, {"messages": [{"role": "system", "content": "Own"}, {"role": "user", "content": "Ho"}]}]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = f"--model={write_chat_model(tmp_path)}", f"--prompts_file={file}", "--system_prompt=Be brief"
    prompts = []

    def stop_before_loading(questions, _):
        prompts.extend(question.prompt for question in questions)
        raise KeyboardInterrupt

    monkeypatch.setattr("pagedmoe.cli.generate._sizes", stop_before_loading)
    assert main(["generate", *flags, '--chat_template_kwargs={"enable_thinking": true}']) == 130
    ending = [259, 10, 258, *b"assistant\n", THINK, 10]
    assert prompts == [
        [256, 258, *b"system\n", *system, 259, 10, 258, *b"user\n", *user, *ending]
        for system, user in [(b"Be brief", b"Hi"), (b"Own", b"Ho")]
    ]


PROMPTS = ["Why, é?", "42"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffWhy, é?\r\n\r\n42 \r\n".encode()),
        ("a.TXT", "Why, é?\n42".encode("utf-16")),
        ("a.csv", 'id;Prompt\r\n1;"Why, é?"\r\n2;42\r\n'.encode("utf-8-sig")),
        ("a.jsonl", '{"prompt": "Why, é?"}\n\n{"prompt": 42}'.encode()),
        ("a.md.gz", gzip.compress("Why, é?\n42".encode(), mtime=0)),
        ("rows", '{"Prompt": "Why, é?"}\n{"prompt": 42}'.encode()),
        ("array", json.dumps([{"prompt": text} for text in PROMPTS], indent=1).encode()),
        ("rows.txt", 'id,prompt\n1,"Why, é?"\n2,42'.encode()),
        ("a.json", json.dumps(PROMPTS).encode()),
    ],
)
def test_prompts_are_read_as_people_save_them(tmp_path, name, content):
    (file := tmp_path / name).write_bytes(content)
    assert [prompt.given for prompt in read_prompts(str(file), "prompt")] == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b" \n", "no prompts"),
        ("a.txt", "é".encode("cp1252"), "save it as UTF-8"),
        ("a.jsonl", b'{"prompt": "a"}\n{"question": "b"}', "line 2: .*'question'.*--prompt_column"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2: .*not valid JSON"),
        ("a.jsonl", b'{"messages": []}', "line 1: a conversation"),
        ("a.csv", b"question\nWhy?", "--prompt_column"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_by_its_line(tmp_path, name, content, words):
    (file := tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=words):
        read_prompts(str(file), "prompt")


@pytest.mark.parametrize("first", ["Define these words: quick, prompt, rapid", '{"prompt": "a cat"} is wrong. Why?'])
def test_a_prompt_that_only_names_the_column_is_a_prompt(tmp_path, first):
    (file := tmp_path / "a.txt").write_text(f"{first}\nOne, two, three")
    assert [prompt.given for prompt in read_prompts(str(file), "prompt")] == [first, "One, two, three"]


def test_every_end_token_stops(folder, capsys, tmp_path):
    tokens = generate(capsys, folder, "--resident_experts=0.5")["token_ids"]
    (write_tiny_model(tmp_path, "mixtral") / "generation_config.json").write_text(
        f'{{"eos_token_id": [257, {tokens[2]}]}}'
    )
    assert generate(capsys, tmp_path, "--resident_experts=0.5")["token_ids"] == tokens[: tokens.index(tokens[2]) + 1]


def test_the_command_line_wins_over_a_config_file(folder, capsys, tmp_path):
    (tmp_path / "flags.yaml").write_text("max_tokens: 2\nresident_experts: 0.5\n")
    result = generate(capsys, folder, f"--config={tmp_path / 'flags.yaml'}")
    assert len(result["token_ids"]) == 6
    assert result["paging"]["misses"] > 0


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--resident_experts=0", "--resident_experts=0.3"),
        ("--resident_experts=50", "fraction"),
        ("--device_memory=10KB", "--device_memory="),
        ("--device_memory=lots", "24GiB"),
        ("--max_token=3", "did you mean max_tokens"),
        ("--temperature=-1", "temperature"),
        ("--system_prompt=Be brief", "leave out --raw"),
        ("--prompts_file=a.txt", "only one"),
        ("--dtype=int4", "bfloat16"),
        ("--kv_dtype=int8", "<fp8>"),
        ("--config=missing.yaml", "missing.yaml"),
        ("--model=./missing", "not a folder"),
        ("--model=mixtral-8x7b", "memory"),
    ],
)
def test_a_mistake_gets_one_line(flag, words, folder, capsys):
    assert main(arguments(folder, "--host_memory=1GiB", "--device_memory=1GiB", flag)) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert words in output.err


def in_new_process(arguments, **environment):
    command = [sys.executable, "-P", "-m", "pagedmoe.cli.main", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_a_second_run_compiles_nothing(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    runs = [
        in_new_process(arguments(folder), PAGEDMOE_CACHE=str(tmp_path), JAX_DEBUG_LOG_MODULES="jax._src.compiler")
        for _ in range(2)
    ]
    assert runs[0].stdout == runs[1].stdout != ""
    assert ["CACHE MISS" in run.stderr for run in runs] == [True, False]
    assert "jit_step" in runs[0].stderr and "jit_step" not in runs[1].stderr  # It was not even traced.


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "offline", "advice"),
    [("a/gated", "0", "accept its terms"), ("a/misspelt", "0", "check the spelling"), ("a/b", "1", "HF_HUB_OFFLINE")],
)
def test_a_hub_model_out_of_reach_gets_one_line(model, offline, advice, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        result = in_new_process(arguments(model), HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path), HF_HUB_OFFLINE=offline)
        hub.shutdown()
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert advice in result.stderr
