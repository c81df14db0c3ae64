"""Has coding agents read a file through a running server, with the settings that docs/guide/clients.md gives.

Usage: python benchmarks/coding_agents.py [URL [AGENT...]]     The default is http://127.0.0.1:8000, and every agent.

It needs `codex`, `opencode`, `pi` and `claude` on the PATH, and the default model served as `local` with a
--max_model_len of 65536. That model is too small to be an agent, so a relay adds one field to each request, which
dictates its words: a call that reads the file, and then what the agent sent back as the file's text. The rest of each
request, and every reply, passes unchanged. Each agent gets an empty home folder, and has its other traffic turned off.
"""

import http.client
import http.server
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import urllib.parse
from pathlib import Path
from typing import ClassVar, NamedTuple

URL = urllib.parse.urlsplit(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000")
TASK = "Which word is in notes.txt?"


class Agent(NamedTuple):
    command: list[str]
    calls: list[dict]  # The last one reads the file.
    files: dict[str, str]  # In the home folder.
    environment: dict[str, str]


def agents(url: str, notes: Path) -> dict[str, Agent]:
    codex = f"""
        model = "local"
        model_provider = "pagedmoe"
        model_context_window = 65536
        web_search = "disabled"
        check_for_update_on_startup = false
        analytics.enabled = false

        [model_providers.pagedmoe]
        name = "pagedmoe"
        base_url = "{url}/v1"
        wire_api = "responses"
    """
    opencode = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": {"limit": {"context": 65536, "output": 8192}}},
    }

    def pi(api: str, base: str) -> Agent:
        own = {"baseUrl": base, "api": api, "apiKey": "none", "models": [{"id": "local", "contextWindow": 65536}]}
        return Agent(
            ["pi", "--offline", "--model", "pagedmoe/local", "--print", TASK],
            [{"name": "read", "arguments": {"path": str(notes)}}],
            {".pi/agent/models.json": json.dumps({"providers": {"pagedmoe": own}})},
            {},
        )

    return {
        "codex": Agent(
            ["codex", "exec", "--skip-git-repo-check", TASK],
            [{"name": "exec_command", "arguments": {"cmd": "cat notes.txt"}}],
            {".codex/config.toml": codex},
            {},
        ),
        "opencode": Agent(
            ["opencode", "run", "--model", "pagedmoe/local", TASK],
            [{"name": "read", "arguments": {"filePath": str(notes)}}],
            {".config/opencode/opencode.json": json.dumps({"provider": {"pagedmoe": opencode}})},
            {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_AUTOUPDATE": "1"},
        ),
        "pi-chat": pi("openai-completions", f"{url}/v1"),
        "pi-responses": pi("openai-responses", f"{url}/v1"),
        "pi-messages": pi("anthropic-messages", url),
        "claude": Agent(
            ["claude", "--print", TASK],
            [
                {"name": "ToolSearch", "arguments": {"query": "select:NotebookEdit"}},
                {"name": "Read", "arguments": {"file_path": str(notes)}},
            ],
            {},
            {
                "ANTHROPIC_BASE_URL": url,
                "ANTHROPIC_AUTH_TOKEN": "none",
                "ANTHROPIC_MODEL": "local",
                "ANTHROPIC_DEFAULT_HAIKU_MODEL": "local",
                "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
                "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            },
        ),
    }


class Relay(http.server.BaseHTTPRequestHandler):
    calls: ClassVar[list[dict]] = []  # Those that the model has still to make.
    seen: ClassVar[list[str]] = []  # A line for each request.

    def dictated(self, body: bytes) -> bytes:
        request, word = json.loads(body), re.search(r"word-[0-9a-f]{8}", body.decode())
        words = word[0] if word else "A note"  # Agents also ask for a conversation's title.
        if request.get("tools") and self.calls:
            words = f"<tool_call>{json.dumps([self.calls.pop(0)])}"
        return json.dumps(request | {"structured_outputs": {"choice": [words]}}).encode()

    def relay(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        server = http.client.HTTPConnection(URL.netloc)
        server.request(self.command, self.path, body and self.dictated(body), headers)
        reply, text = server.getresponse(), b""
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.getheader("Content-Type", ""))
        self.end_headers()
        while piece := reply.read1():
            self.wfile.write(piece)
            text += piece
        counts = dict(re.findall(r'"(\w*(?:input|prompt|cached)_tokens)":\s*(\d+)', text.decode()))
        self.seen.append(
            f"{reply.status} {self.command} {self.path}: {counts if reply.status == 200 else text.decode()}"
        )

    do_GET = do_HEAD = do_POST = relay

    def log_message(self, *_: object) -> None:
        pass


def trial(name: str, agent: Agent, notes: Path) -> bool:
    word = f"word-{secrets.token_hex(4)}"
    notes.write_text(word)
    Relay.calls, Relay.seen = list(agent.calls), []
    with tempfile.TemporaryDirectory(dir=Path.home()) as home:  # Codex refuses a home among the temporary files.
        for path, text in agent.files.items():
            Path(home, path).parent.mkdir(parents=True)
            Path(home, path).write_text(text)
        environment = {"PATH": os.environ["PATH"], "HOME": home, **agent.environment}
        how = {
            "cwd": notes.parent,
            "env": environment,
            "stdin": subprocess.DEVNULL,
            "capture_output": True,
            "text": True,
        }
        version = subprocess.run([agent.command[0], "--version"], **how)
        ended = subprocess.run(agent.command, timeout=1800, **how)
    done = ended.returncode == 0 and word in ended.stdout
    print(
        f"{'done' if done else 'FAILED'}: {name} {(version.stdout or version.stderr).strip()}", *Relay.seen, sep="\n  "
    )
    if not done:
        print(ended.stdout, ended.stderr)
    return done


def main() -> bool:
    relay = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        notes = Path(folder, "notes.txt")
        known = agents(f"http://127.0.0.1:{relay.server_port}", notes)
        results = [trial(name, known[name], notes) for name in sys.argv[2:] or known]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
