"""`pagedmoe chat`. It is here to share the engine and the server."""

import io
import re
import signal

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from pagedmoe.cli import chat
from pagedmoe.cli.chat_models import LocalModel, Outcome, RemoteModel
from pagedmoe.cli.main import main
from pagedmoe.serve import SamplingParams
from support.serving import API_KEY

LETTERS = {"logit_bias": {97: 100}}


@pytest.fixture
def talk(monkeypatch, capsys):
    def talk(lines, *flags, status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        assert main(["chat", *flags]) == status
        return capsys.readouterr()

    return talk


def counts(figures):
    return [tuple(map(int, found)) for found in re.findall(r"\((\d+) prompt tokens, (\d+) cached\)", figures)]


def test_each_turn_computes_only_its_new_tokens(engine, talk, monkeypatch):
    model = LocalModel(engine, None, SamplingParams(max_tokens=5, **LETTERS), {})
    monkeypatch.setattr(chat, "_local", lambda *_: model)
    out, err = talk("One turn\n\nTwo\nSix\n/undo\nTen\n/clear\nNew turn\n/exit\nUnread\n", "--system_prompt=Chat")
    first, second, third, again, cleared = counts(err)
    assert out == "aaaaa\n" * 5 and "hit rate" in err and "tokens/s" in err
    assert (second[1], third[1]) == (first[0] + 4, second[0] + 4)  # The last token of a cut answer was never read.
    assert (again[0], cleared[0]) == (third[0], first[0])


@pytest.mark.parametrize("remote", [False, True])
def test_ctrl_c_stops_only_the_answer(remote, engine, server, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    model = LocalModel(engine, None, SamplingParams(**LETTERS), {})
    model = RemoteModel(server.url, API_KEY, None, LETTERS) if remote else model
    for _ in range(2):
        shown = []

        def show(reasoning, content, shown=shown):
            shown.append(content)
            if len(shown) == 3:
                signal.raise_signal(signal.SIGINT)

        assert model.answer([{"role": "user", "content": "Hi"}], show).finish_reason is None and shown == ["a"] * 3
    assert not engine.busy and server.wait_for(running=False)["vllm:kv_cache_usage_perc"] == 0


def test_a_terminal_has_history_and_gets_thinking_apart_and_no_control_character(monkeypatch, capsys, tmp_path):
    asked = []

    class Scripted:
        def answer(self, messages, show):
            asked.append([message["content"] for message in messages])
            show("Hm\x1b", "")
            show("", "[red]Yes\x1b[2J")
            return Outcome(finish_reason="stop")

    monkeypatch.setattr(chat, "_local", lambda *_: Scripted())
    for stream in ("stdin", "stdout"):
        monkeypatch.setattr(f"sys.{stream}.isatty", lambda: True)
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        keys.send_text("dropped\x03ello\x01H\rAgain\r\x04")
        assert main(["chat", f"--history_file={tmp_path / 'history'}"]) == 0
    out, err = capsys.readouterr()
    assert asked == [["Hello"], ["Hello", "[red]Yes\x1b[2J", "Again"]]
    assert out == "[red]Yes\ufffd[2J\n" * 2 and "Thinking: Hm\ufffd\n" in err
    assert "+Hello" in (tmp_path / "history").read_text()


def test_it_talks_to_a_running_server(server, talk):
    flags = f"--base_url={server.url}/v1/", f"--api_key={API_KEY}", "--max_tokens=3", "--temperature=0"
    out, err = talk("A remote question\nMore\n", *flags)
    question = [{"role": "user", "content": "A remote question"}]
    expected = server.client.chat.completions.create(model="tiny", messages=question, max_tokens=3, temperature=0)
    assert out.startswith(f"{expected.choices[0].message.content or ''}\n")
    first, second = counts(err)
    assert first[0] == expected.usage.prompt_tokens and second[1] >= 32 and "hit rate" in err
    for flag, words in {
        "--api_key=x": "401",
        "--model=x": "tiny, org/alias",
        "--dtype=float32": "--dtype is for",
    }.items():
        assert words in talk("", *flags, flag, status=1).err
    assert "maximum context length" in talk("a" * 3000, *flags, status=1).err
    assert "no URL" in talk("", "--base_url=here:1", status=1).err


@pytest.mark.slow
def test_it_loads_a_model_and_says_why_its_length_is_limited(chat_model, talk):
    flags = "--dtype=float32", "--kv_cache_tokens=64", "--max_num_batched_tokens=1", "--max_tokens=2"
    _, err = talk("Hi\n", f"--model={chat_model}", *flags)
    assert counts(err) == [(22, 0)] and "64 of the model's 4096 tokens, as the KV cache holds no more" in err
