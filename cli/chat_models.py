"""What `pagedmoe chat` talks to: a model in this process, or a running server."""

import contextlib
import dataclasses
import http.client
import json
import signal
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from prometheus_client.parser import text_string_to_metric_families

from ..common.errors import UserError
from ..serve.engine import Engine
from ..serve.questions import ReplyRules, new_question, stream
from ..serve.request import SamplingParams
from ..serve.text.dialect import Dialect
from .answer_figures import paging_line, paging_since, traffic

type Messages = Sequence[Mapping[str, Any]]
type Show = Callable[[str, str], None]  # Takes new thinking and new content.

_METRICS = {"hits": "expert_hits", "misses": "expert_misses", "bytes_copied": "expert_copied_bytes"}


@dataclasses.dataclass
class Outcome:
    """Filled in as far as an answer gets."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    finish_reason: str | None = None  # None if Ctrl-C stopped it.
    paging: str = ""


class ChatModel(Protocol):
    def answer(self, messages: Messages, show: Show) -> Outcome:
        """Ctrl-C ends the answer, and raises nothing."""
        ...


class LocalModel:
    """The engine's prefix cache keeps the conversation's KV from turn to turn."""

    def __init__(
        self, engine: Engine, adapter: str | None, params: SamplingParams, variables: Mapping[str, Any]
    ) -> None:
        self._engine, self._adapter, self._params = engine, adapter, params
        self._dialect = Dialect(engine.vocabulary_of(adapter).tokenizer, engine.model.architecture.vocabulary)
        self._rules = ReplyRules(chat_template_kwargs=variables)

    def answer(self, messages: Messages, show: Show) -> Outcome:
        engine, before = self._engine, dataclasses.replace(self._engine.counters)
        with _deferred_interrupt() as interrupted:
            question = new_question(self._dialect, messages, self._params, self._adapter, self._rules)
            outcome = Outcome(len(question.prompt))
            for piece in stream(engine, question, interrupted.is_set):
                show(piece.reasoning, piece.content)
                outcome.cached_tokens, outcome.finish_reason = piece.cached_tokens, piece.finish_reason
                outcome.generated_tokens += len(piece.tokens)
        outcome.paging = paging_line(engine, paging_since(engine, before, engine.counters))
        return outcome


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """An exception in the middle of a step would lose the engine's state."""
    interrupted = threading.Event()
    usual = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, usual)


class RemoteModel:
    """Through OpenAI's chat API."""

    def __init__(self, base_url: str, api_key: str | None, name: str | None, fields: Mapping[str, Any]) -> None:
        """With no `name`, it is the server's first model. `fields` go into every request."""
        if not base_url.startswith(("http://", "https://")):
            raise UserError(f"--base_url={base_url} is no URL; write it as http://127.0.0.1:8000/v1")
        self._root, self._fields = base_url.rstrip("/").removesuffix("/v1"), fields
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        with self._open("/v1/models") as reply:
            names = [model["id"] for model in json.load(reply)["data"]]
        if not names or name not in (None, *names):
            raise UserError(f"{base_url} serves {', '.join(names) or 'no model'}; give one of them to --model")
        self.name = name or names[0]

    def answer(self, messages: Messages, show: Show) -> Outcome:
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = {**self._fields, "model": self.name, "messages": messages, "stream": True, "stream_options": usage}
        outcome = Outcome()
        with contextlib.suppress(KeyboardInterrupt):  # The server ends an answer whose connection is closed.
            before = self._paging()
            with self._open("/v1/chat/completions", body) as reply:
                for line in reply:
                    if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                        _read_chunk(json.loads(data), outcome, show)
            if outcome.finish_reason is None:
                raise UserError(f"{self._root} closed the connection before the answer ended; see its log")
            if before and (after := self._paging()):
                outcome.paging = traffic({key: after[key] - before[key] for key in after})
        return outcome

    def _paging(self) -> dict[str, int] | None:
        """The whole server's counts, which only ours has."""
        with contextlib.suppress(UserError), self._open("/metrics") as reply:
            found = {family.name: family.samples for family in text_string_to_metric_families(reply.read().decode())}
            return {key: int(found[f"pagedmoe:{name}"][0].value) for key, name in _METRICS.items()}
        return None

    @contextlib.contextmanager
    def _open(self, path: str, body: Any = None) -> Iterator[Any]:
        url = self._root + path
        try:
            request = urllib.request.Request(url, body and json.dumps(body).encode(), self._headers)
            with urllib.request.urlopen(request) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            cause = error.read().decode(errors="replace")
            with contextlib.suppress(ValueError, LookupError, TypeError):
                cause = json.loads(cause)["error"]["message"]
            fix = "; set --api_key or PAGEDMOE_API_KEY" * (error.code == 401)
            raise UserError(f"{url} answered {error.code}: {cause:.300}{fix}") from error
        except (UserError, BrokenPipeError):
            raise
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            cause = getattr(error, "reason", error)
            raise UserError(f"Cannot talk to {url} ({cause}); start the server, or correct --base_url") from error


def _read_chunk(chunk: dict[str, Any], outcome: Outcome, show: Show) -> None:
    if "error" in chunk:
        raise UserError(f"The server failed: {chunk['error']['message']}")
    for choice in chunk["choices"]:
        delta = choice["delta"]
        show(delta.get("reasoning") or delta.get("reasoning_content") or "", delta.get("content") or "")
        outcome.finish_reason = choice.get("finish_reason") or outcome.finish_reason
    if usage := chunk.get("usage"):
        outcome.prompt_tokens, outcome.generated_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        outcome.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
