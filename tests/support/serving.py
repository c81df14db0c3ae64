"""A tiny chat model with thinking and tools, and a real server process for it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time

import anthropic
import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from support import optimiser
from support.tiny import write_tiny_model, write_tokenizer

EOS, END, THINK, END_THINK = 257, 259, 260, 261
VALID_IDS = 264
API_KEY = "secret"
# Sliding and global layers, half of the experts resident, and KV for little more than one longest request.
SETTINGS = {
    "dtype": "float32",
    "resident_experts": 0.5,
    "max_model_len": 2080,
    "kv_cache_tokens": 2112,
    "max_num_batched_tokens": 16,
}
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<turn>tools\n{{ tools | tojson }}<end>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n"
    "{% if enable_thinking is true %}<think>\n{% elif enable_thinking is false %}<think></think>\n{% endif %}"
    "{% endif %}"
)
# A schema that only one value fits, and a call with that value as TEMPLATE writes it.
CITY = {
    "type": "object",
    "properties": {"city": {"const": "Oslo"}},
    "required": ["city"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def scripted(text):
    """Fields that make the model write `text`, at any chat endpoint."""
    return {"structured_outputs": {"choice": [text]}, "chat_template_kwargs": {"enable_thinking": False}}


def without_ids(value):
    """A client's objects as plain values, less what is random and what its stream helpers add."""
    value = value.model_dump(exclude_none=True, warnings=False) if hasattr(value, "model_dump") else value
    if isinstance(value, dict):
        own = ("id", "call_id", "signature", "parsed_arguments")
        return {key: without_ids(item) for key, item in value.items() if key not in own}
    return list(map(without_ids, value)) if isinstance(value, list) else value


def write_chat_tokenizer(folder, template, markers, special):
    """The tiny tokenizer with `markers` as its ids from 260 on."""
    write_tokenizer(folder, template)
    definition = json.loads((folder / "tokenizer.json").read_text())
    like = definition["added_tokens"][0] | {"special": special}
    definition["added_tokens"] += [like | {"id": 260 + n, "content": marker} for n, marker in enumerate(markers)]
    (folder / "tokenizer.json").write_text(json.dumps(definition))


def write_chat_model(folder):
    write_tiny_model(folder, "gemma4")
    write_chat_tokenizer(folder, TEMPLATE, ["<think>", "</think>", "<tool_call>", "</tool_call>"], special=True)
    return folder


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        while not (found := re.search(r"Serving .* at (http://\S+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        self.url = found[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=API_KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=API_KEY, max_retries=0, timeout=600)
        self.http = httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=600)

    def metrics(self):
        """By name, with the reason for an end after a slash."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            "/".join(filter(None, [sample.name, sample.labels.get("finished_reason")])): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, running):
        """The metrics, once some answer runs, or once none runs or waits."""
        for _ in range(6000):
            metrics = self.metrics()
            if bool(metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]) == running:
                return self.metrics()
            time.sleep(0.02)
        raise AssertionError(metrics)

    def compilations(self):
        return self.log.read_text().count("Compiling jit")


@contextlib.contextmanager
def running_server(log, own_programs=False, optimised=True, **flags):
    flags = {"port": 0, "api_key": API_KEY, **flags}
    command = [sys.executable, "-P", "-m", "pagedmoe.cli.main", "serve", *(f"--{k}={v}" for k, v in flags.items())]
    environment = os.environ | {"JAX_LOG_COMPILES": "1"}
    if optimised:  # It repays a server that takes many steps.
        environment["XLA_FLAGS"] = optimiser.users_flags()
    if own_programs:  # Programs that another worker's server had cached would leave no line in the log.
        environment["JAX_COMPILATION_CACHE_DIR"] = str(log.with_name("programs"))
    with log.open("w") as file:
        process = subprocess.Popen(command, stderr=file, env=environment)
    try:
        server = Server(process, log)
        with server.client, server.anthropic, server.http:
            yield server
    finally:
        process.kill()
        process.wait()
