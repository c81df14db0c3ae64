"""Sends the costliest request bodies that we know to a server of its own, and measures what each does to it.

Usage: python benchmarks/worst_requests.py [--template=FILE] [--only=WORD]

The server has the default model's tokenizer and context length, but one small layer of random weights, so that the
figures are the server's and not the model's. `--template` takes another chat template. Each body is sent twice: once
while memory is sampled, and once while a second client sends short requests, one after another.

A body that asks for 128 answers also fills the batch, as any such request does. It is judged by what it adds to a
plain request for the same prompt and answers.
"""

import argparse
import contextlib
import functools
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
import psutil

from pagedmoe.models.weights.source import DEFAULT_MODEL
from pagedmoe.serve import request_limits as limits

SIZE = 16 * 2**20
TARGETS = {"seconds": 1.0, "MiB": 200, "delay ms": 100}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_local_experts": 8}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
BASE = {"max_tokens": 1, "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]
FILLER = "\0filler"  # Stands for the part of a body that is repeated.


def body(fields: dict[str, Any], unit: str = "", start: str = "", end: str = "") -> bytes:
    """Of the full size. `unit` is repeated in place of `FILLER`; otherwise an ignored string makes up the size."""
    if not unit:
        fields, unit, start, end = fields | {"metadata": FILLER}, "x", '"', '"'
    head, _, tail = json.dumps(BASE | fields, separators=(",", ":")).partition(json.dumps(FILLER))
    head, repeated, tail = (head + start).encode(), unit.encode(), (end + tail).encode()
    assert len(head + tail) <= SIZE
    return head + repeated * ((SIZE - len(head + tail)) // len(repeated)) + tail


def bodies() -> Iterator[tuple[str, str, bytes]]:
    """Each has a name and a route. Many sit just inside a limit, where the most work is done."""
    yield from malformed()
    yield from texts()
    yield from conversations()
    yield from agents()
    yield from grammars()
    yield "50,000 stop tokens, n=128", TEXT, body({"prompt": "a", "n": 128, "stop_token_ids": [1] * 50_000})


def batches() -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each has a name, a plain request that fills the batch, and what makes that request costly."""
    sampling = {"stop_token_ids": [*range(limits.MAX_STOP_TOKENS)], "min_tokens": 1, "stop": ["a" * 256] * 64}
    sampling |= {"logit_bias": dict.fromkeys(range(limits.MAX_BIASES), 1)}
    choices = [f"{n:090}" for n in range(limits.MAX_CHOICES)]
    yield "every sampling list at its limit, n=128", {"prompt": "a", "n": 128}, sampling
    yield "10,000 choices, n=128", {"prompt": "a", "n": 128}, {"guided_choice": choices}
    yield "7.5 MiB echoed, n=128", {"prompt": " " * 240 * 256 + "a", "n": 128}, {"echo": True}


def malformed() -> Iterator[tuple[str, str, bytes]]:
    ids = [40_000] * limits.MAX_TOKENS
    yield "8 million ids", TEXT, body({"prompt": FILLER}, "1,", "[", "null]")
    yield "a million ids and a null", TEXT, body({"prompt": [*ids, None]})
    yield "a million ids", TEXT, body({"prompt": ids})
    yield "a million short prompts", TEXT, body({"prompt": ["an odd one"] * len(ids)})
    yield "a million ids in 1,024 prompts, one empty", TEXT, body({"prompt": [ids[:1024]] * 1023 + [[]]})
    yield "5 million empty objects", CHAT, body({"messages": FILLER}, "{},", "[", "{}]")
    yield "16 million brackets", CHAT, body({"messages": FILLER}, "[")
    yield "8 million escapes", TEXT, body({"prompt": FILLER}, '\\\\\\"', '"', '"')
    yield "one number", TEXT, body({"prompt": "a", "seed": FILLER}, "9")
    yield "numbers of 4,300 digits", TEXT, body({"prompt": FILLER}, "9" * 4300 + ",", "[", "1]")
    yield "199,000 unknown fields", TEXT, body({"prompt": "a"} | {f"field {n}": n for n in range(199_000)})
    yield "a model's name", TEXT, body({"prompt": "a", "model": FILLER}, "a", '"😀', '"')
    yield "a million ids to decode", "/detokenize", body({"tokens": ids})


def texts() -> Iterator[tuple[str, str, bytes]]:
    noise = random.Random(0).randbytes(2**19).hex()
    for name, unit, start in [("noise", noise, '"'), ("one word", "a", '"'), ("spaces and an emoji", " ", '"😀')]:
        yield f"{name}, truncated", TEXT, body({"prompt": FILLER, "truncate_prompt_tokens": 4}, unit, start, '"')
        yield f"{name} to tokenise", "/tokenize", body({"prompt": FILLER}, unit, start, '"')
        yield f"{name} as a message", CHAT, body({"messages": [HELLO[0] | {"content": FILLER}]}, unit, start, '"')
    yield "a million tokens with their names", "/tokenize", body({"prompt": noise, "return_token_strs": True})
    yield "1,000 long prompts, one empty", TEXT, body({"prompt": ["a" * 16_000] * 999 + [""]})


def conversations() -> Iterator[tuple[str, str, bytes]]:
    turns = [*HELLO, {"role": "assistant", "content": "Hello"}] * (limits.MAX_MESSAGES // 2)
    parts = [{"type": "text", "text": "a"}] * 66_000
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": FILLER}}]}
    yield "10,000 messages", "/tokenize", body({"messages": turns})
    yield "66,000 parts of a message", "/tokenize", body({"messages": [HELLO[0] | {"content": parts}]})
    yield "5 million objects in a past call", CHAT, body({"messages": [*HELLO, call]}, "{},", '"[', '{}]"')
    yield "1,024 forced tools", CHAT, body(forced_tools(limits.MAX_TOOLS, 8))
    yield "128 forced tools of 100 arguments", CHAT, body(forced_tools(128, 100))


def agents() -> Iterator[tuple[str, str, bytes]]:
    """Messages of one role are joined, and a response repeats its request's settings and is stored."""

    def response(fields: dict[str, Any], *filler: str) -> bytes:
        return body({"max_tokens": None, "max_output_tokens": 1, "input": "Hello"} | fields, *filler)

    same_role, word = [{"role": "user", "content": "a " * 800}] * limits.MAX_MESSAGES, ("a", '"', '"')
    functions = [{"type": "function", "name": f"f{n}"} for n in range(limits.MAX_TOOLS)]
    namespace = {"type": "namespace", "name": "n", "description": FILLER, "tools": functions}
    call = {"type": "function_call", "name": "f", "status": "incomplete", "arguments": FILLER}
    padded = {"input": same_role, "unknown": FILLER}  # This API reads the `metadata` that `body` would pad with.
    yield "responses: 10,000 items of one role", RESPONSES, response(padded, "x", '"', '"')
    yield "responses: metadata to repeat and store", RESPONSES, response({"metadata": {"a": FILLER}}, *word)
    yield "responses: 1,024 tools share a description", RESPONSES, response({"tools": [namespace]}, *word)
    yield "responses: 5 million objects in a cut call", RESPONSES, response({"input": [call]}, "{},", '"[', '{}"')
    blocks = [{"type": "text", "text": "a " * 100}] * 66_000
    results = [{"type": "tool_result", "content": "a"}] * 66_000
    yield "messages: 10,000 turns of one role", MESSAGES, body({"messages": same_role})
    yield "messages: 66,000 blocks of a turn", MESSAGES, body({"messages": [HELLO[0] | {"content": blocks}]})
    yield "messages: 66,000 results of tools", MESSAGES, body({"messages": [HELLO[0] | {"content": results}]})
    yield "messages: 10,000 turns to count", f"{MESSAGES}/count_tokens", body({"messages": same_role})


def forced_tools(count: int, arguments: int) -> dict[str, Any]:
    def parameters(tool: int) -> dict[str, Any]:
        return {"properties": {f"a{tool}_{n}": {"type": "string", "maxLength": n + 1} for n in range(arguments)}}

    tools = [{"function": {"name": f"f{n}", "parameters": parameters(n)}} for n in range(count)]
    return {"messages": HELLO, "tools": tools, "tool_choice": "required", "truncate_prompt_tokens": 4}


def grammars() -> Iterator[tuple[str, str, bytes]]:
    def chain(length: int, link: Callable[[dict[str, str]], Any]) -> dict[str, Any]:
        links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
        return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}}

    pairs = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    costly = {
        "a chain of 10,000 references": {"guided_json": chain(10_000, lambda rest: {"type": "array", "items": rest})},
        "a schema with 2^40 cases": {"guided_json": {"type": "object", "allOf": pairs}},
        "an array of a billion items": {"guided_json": {"type": "array", "minItems": 10**9}},
        "a regex of a million letters, n=16": {"guided_regex": "(a{1000}){1000}", "n": 16},
        "the same after a free letter": {"guided_regex": "[xy](a{1000}){1000}", "n": 16, "max_tokens": 2},
        "a GBNF grammar of 1 MiB": {"guided_grammar": "root ::= " + '"a" | ' * 174_000 + '"b"'},
        "a Lark grammar in 500,000 brackets": {"guided_grammar": f'start: {"(" * 500_000}"a"{")" * 500_000}'},
    }
    for name, fields in costly.items():
        yield name, TEXT, body({"prompt": "a"} | fields)
    yield "a schema of 16 MiB", TEXT, body({"prompt": "a", "guided_json": {"const": FILLER}}, "a", '"', '"')


@contextlib.contextmanager
def server(template: Path | None) -> Iterator[tuple[psutil.Process, int]]:
    with tempfile.TemporaryDirectory() as name, open(log := Path(name) / "log", "w") as file:
        for each in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            Path(name, each).write_bytes(Path(huggingface_hub.hf_hub_download(DEFAULT_MODEL, each)).read_bytes())
        config = Path(name, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | SMALL))
        if template:
            Path(name, "chat_template.jinja").write_bytes(template.read_bytes())
        flags = ["--random_weights", "--port=0", "--max_num_batched_tokens=64"]
        command = [sys.executable, "-P", "-m", "pagedmoe.cli.main", "serve", f"--model={name}", *flags]
        process = psutil.Popen([*command, "--kv_cache_tokens=131072"], stderr=file, stdin=subprocess.DEVNULL)
        try:
            while not (found := re.search(r"Serving .* at http://127.0.0.1:(\d+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield process, int(found[1])
        finally:
            process.kill()
            process.wait()


def post(port: int, route: str, content: bytes) -> tuple[float, int, bytes]:
    """Seconds from the first byte sent to the last received, the status, and the start of the reply."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        start = time.perf_counter()
        connection.request("POST", route, content)
        response = connection.getresponse()
        reply = response.read()
        return time.perf_counter() - start, response.status, reply[:200]


def short_request(port: int) -> float:
    time.sleep(0.01)  # Otherwise this client and the engine would keep two cores busy by themselves.
    seconds, status, reply = post(
        port, TEXT, b'{"prompt": "Hello", "max_tokens": 2, "temperature": 0, "ignore_eos": true}'
    )
    assert status == 200, reply
    return seconds


def memory(process: psutil.Process) -> int:
    """The server's resident bytes, and those that each of its workers shares with no other process."""
    total = process.memory_info().rss
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total


def sampled[T](send: Callable[[], T], sample: Callable[[], float]) -> tuple[T, float]:
    """The result of `send`, and the largest sample taken while it ran."""
    with ThreadPoolExecutor(1) as thread:
        sending, samples = thread.submit(send), [sample()]
        while not sending.done():
            samples.append(sample())
        return sending.result(), max(samples)


def measure(process: psutil.Process, port: int, usual: float, name: str, route: str, content: bytes) -> list[float]:
    """Prints and returns a figure for each of `TARGETS`. `usual` is the time of a short request alone."""
    send, before = functools.partial(post, port, route, content), memory(process)
    _, peak = sampled(send, lambda: memory(process))
    (seconds, status, reply), slowest = sampled(send, lambda: short_request(port))
    mebibytes, delay = max(peak - before, 0) / 2**20, (slowest - usual) * 1e3
    cause = reply.decode(errors="replace").partition('"message":"')[2][:70]
    print(f"{name:44}{status:7}{seconds:10.2f}{mebibytes:10.0f}{delay:10.0f}  {cause}", flush=True)
    assert status < 500
    return [seconds, mebibytes, delay]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--template", type=Path)
    parser.add_argument("--only", default="", help="Sends only the bodies that have this in their name.")
    arguments = parser.parse_args()
    with server(arguments.template) as (process, port):
        alone = [short_request(port) for _ in range(100)][10:]
        usual = statistics.median(alone)
        print(f"A short request alone takes {usual * 1e3:.0f} ms, and at most {max(alone) * 1e3:.0f} ms.\n")
        print(f"{'body':44}{'status':>7}{''.join(f'{name:>10}' for name in TARGETS)}  reply")
        run = functools.partial(measure, process, port, usual)
        rows = {case[0]: run(*case) for case in bodies() if arguments.only in case[0]}
        for name, plain, costly in (case for case in batches() if arguments.only in case[0]):
            rows[name] = run(name, TEXT, body(plain | costly))
            seconds, _, delay = run("  the same answers, asked for plainly", TEXT, json.dumps(BASE | plain).encode())
            rows[name] = [rows[name][0] - seconds, rows[name][1], rows[name][2] - delay]
    print()
    met = True
    for column, (figure, target) in enumerate(TARGETS.items()):
        worst, name = max((row[column], name) for name, row in rows.items())
        print(f"measured: worst {figure} {worst:.3g} (target {target:g}), for {name}")
        met &= worst < target
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
