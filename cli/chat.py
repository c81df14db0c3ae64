"""`pagedmoe chat`: a conversation in the terminal."""

import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from absl import flags
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, InMemoryHistory
from rich.console import Console

from ..common.errors import UserError
from ..models.loading.choice import adapter_tokenizer
from ..models.loading.options import ModelOptions
from ..serve.engine import Engine
from ..serve.memory.limits import EngineOptions
from ..serve.request import SamplingParams
from . import answer_flags
from .chat_models import ChatModel, LocalModel, Outcome, RemoteModel
from .memory_table import length_line, memory_table
from .options import define_options, read_options
from .parsing import command_flags
from .progress import ProgressBars
from .terminal import plain, shown

FLAGS = command_flags()
_LOCAL_FLAGS = define_options(FLAGS, ModelOptions, EngineOptions, without=["max_num_seqs", "prefix_caching"])
answer_flags.define_answer_flags(FLAGS, max_tokens=None)
flags.DEFINE_string("base_url", None, "Talk to the server here. --model is then one of its names.", flag_values=FLAGS)
flags.DEFINE_string("api_key", None, "That server's key. Default: $PAGEDMOE_API_KEY.", flag_values=FLAGS)
flags.DEFINE_string("history_file", None, "Keep what you type here, for the next chat's Up key.", flag_values=FLAGS)

_HELP = "/clear starts again, /undo takes the last turn back, and Ctrl-D or /exit leaves. Ctrl-C stops an answer."
_ENDINGS = {None: "stopped", "length": "cut at --max_tokens or the length limit"}


def main() -> None:
    params, variables = SamplingParams(**answer_flags.sampling(FLAGS)), answer_flags.variables(FLAGS)
    lines = _typed(_history()) if sys.stdin.isatty() else sys.stdin
    model = _remote(variables) if FLAGS.base_url else _local(params, variables)
    turns: list[dict[str, Any]] = []
    _note(_HELP)
    for line in filter(str.strip, lines):
        match line.strip():
            case "/exit" | "/quit":
                break
            case "/clear":
                turns.clear()
            case "/undo":
                del turns[-2:]
            case "/help":
                _note(_HELP)
            case _:
                turns += _exchange(model, turns, {"role": "user", "content": line.rstrip("\r\n")})


def _local(params: SamplingParams, variables: dict[str, Any]) -> ChatModel:
    choice, progress = answer_flags.choice(FLAGS), ProgressBars()
    source, adapter = choice.open(), next(iter(choice.adapters), None)
    adapter_tokenizer(adapter, source).conversation([])  # Refuses a model with no template before it loads.
    sizes = read_options(FLAGS, EngineOptions, max_num_seqs=1)
    engine = Engine.load(source, choice.options, sizes, progress, choice.adapters)
    lines = f"back end  {engine.model.backend}", memory_table([x.model for x in engine.executor.splits], engine.limits)
    print(*lines, length_line(engine, sizes), sep="\n", end="\n\n", file=sys.stderr)
    engine.executor.prepare(progress, engine.limits.buckets)
    return LocalModel(engine, adapter, params, variables)


def _remote(variables: dict[str, Any]) -> ChatModel:
    if given := sorted(name for name in {*_LOCAL_FLAGS, "adapter"} - {"model"} if FLAGS[name].present):
        raise UserError(
            f"--{given[0]} is for a model that chat loads itself; give it to the server, or drop --base_url"
        )
    fields = {name: value for name, value in answer_flags.sampling(FLAGS).items() if FLAGS[name].present}
    fields |= {"chat_template_kwargs": variables} if variables else {}
    key, name = FLAGS.api_key or os.environ.get("PAGEDMOE_API_KEY"), FLAGS.model if FLAGS["model"].present else None
    model = RemoteModel(FLAGS.base_url, key, name, fields)
    _note(f"Talking to {model.name} at {FLAGS.base_url}")
    return model


def _history() -> FileHistory | InMemoryHistory:
    if FLAGS.history_file is None:
        return InMemoryHistory()
    try:
        os.close(os.open(path := os.path.expanduser(FLAGS.history_file), os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        raise UserError(f"Cannot write --history_file={FLAGS.history_file}: {error.strerror}") from error
    return FileHistory(path)


def _typed(history: FileHistory | InMemoryHistory) -> Iterator[str]:
    """Ctrl-C drops the line. A pasted text stays one message."""
    session = PromptSession[str](history=history)
    while True:
        try:
            yield session.prompt("> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _exchange(model: ChatModel, turns: list[dict[str, Any]], question: dict[str, Any]) -> list[dict[str, Any]]:
    """The question and its answer, or nothing if no answer came."""
    reply = _Reply()
    try:
        outcome = model.answer([*answer_flags.opening(FLAGS), *turns, question], reply.show)
    except UserError as error:
        reply.end()
        if not sys.stdin.isatty():  # A script's later lines would be answered out of context.
            raise
        _note(f"{error}. That message is left out; /undo and /clear shorten the conversation")
        return []
    reply.end()
    _note(reply.figures(outcome))
    answer = {"role": "assistant", "content": reply.content, "reasoning": reply.reasoning or None}
    return [question, answer] if reply.content or outcome.finish_reason else []


class _Reply:
    """Content goes to stdout, and thinking, dimmed, to stderr."""

    def __init__(self) -> None:
        self.reasoning = self.content = ""
        self._start = self._last = time.perf_counter()
        self._first: float | None = None
        self._thinking = False

    def show(self, reasoning: str, content: str) -> None:
        self._last = time.perf_counter()
        self._first = self._first or self._last
        if reasoning:
            _note(("" if self._thinking else "Thinking: ") + reasoning, end="")
            self.reasoning, self._thinking = self.reasoning + reasoning, True
        if content:
            self._end_thought()
            print(shown(content), end="", flush=True)
            self.content += content

    def end(self) -> None:
        self._end_thought()
        print(flush=True)

    def figures(self, outcome: Outcome) -> str:
        parts, count = [_ENDINGS.get(outcome.finish_reason)], outcome.generated_tokens
        if self._first:
            prompt = f" ({outcome.prompt_tokens} prompt tokens, {outcome.cached_tokens} cached)"
            parts.append(f"first token in {self._first - self._start:.2f} s{prompt * bool(outcome.prompt_tokens)}")
        if self._first and count > 1:
            parts.append(f"{count} tokens at {(count - 1) / max(self._last - self._first, 1e-9):.1f} tokens/s")
        return f"[{'; '.join(filter(None, [*parts, outcome.paging]))}]"

    def _end_thought(self) -> None:
        if self._thinking:
            _note("\n")
        self._thinking = False


def _note(text: str, end: str = "\n") -> None:
    Console(stderr=True).out(plain(text.expandtabs(4)), end=end, style="dim", highlight=False)
