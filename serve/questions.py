"""Prompts that are answered in this process, for the Python API and the commands `generate` and `chat`."""

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.errors import UserError
from ..models.hf.messages import read_tool
from .engine import Engine
from .request import SamplingParams, Token, Update
from .text.dialect import Dialect, Offered, Reading, Splitter, Wanted, check_takes_tools
from .text.grammar import Follower, Grammar, as_grammar
from .text.lark import Schema
from .text.reply_parser import Parts
from .text.tool_calls import Call, joined

# Raw text, token ids, or a conversation for the model's chat template.
type Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """The answer to one prompt, or in a stream what one step added to it.

    Attributes:
      text: All that the model wrote. For a conversation, the next three are its parts.
      tool_calls: In the form of OpenAI's chat API. In a stream, they come whole with the last piece.
      tokens: The generated tokens, a final stop token included.
      prompt_tokens: With `SamplingParams.prompt_logprobs`, each token of the prompt but the first.
      cached_tokens: Of the prompt, found in the prefix cache.
      finish_reason: `stop` or `length`. In a stream, it is None until the last piece.
    """

    text: str
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()
    tokens: Sequence[Token]
    prompt_token_ids: Sequence[int]
    prompt_tokens: Sequence[Token] | None
    cached_tokens: int = 0
    finish_reason: str | None

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def message(self) -> dict[str, Any]:
        """To append to the conversation."""
        parts = {"reasoning": self.reasoning, "tool_calls": list(self.tool_calls)}
        return {"role": "assistant", "content": self.content} | {key: part for key, part in parts.items() if part}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplyRules:
    """See `LLM.generate`."""

    chat_template_kwargs: Mapping[str, Any] | None = None
    schema: Schema | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.schema, dict | None):
            raise UserError("schema must be a JSON schema as a dict, such as a pydantic model's model_json_schema()")
        if not isinstance(self.tool_choice, str):
            raise UserError("tool_choice must be auto, required, none or a function's name")


class Question(NamedTuple):
    """A prompt that is ready for the engine."""

    prompt: Sequence[int]
    params: SamplingParams
    adapter: str | None = None
    follower: Follower | None = None
    reading: Reading | None = None
    hidden: Sequence[str] = ()  # Special tokens that stay in the engine's text only to be read.


def new_question(
    dialect: Dialect, prompt: Any, params: SamplingParams, adapter: str | None, rules: ReplyRules
) -> Question:
    try:
        if not (len(prompt) > 0 and isinstance(prompt[0], Mapping)):
            return _plain_question(dialect, prompt, params, adapter, rules)
    except (TypeError, KeyError) as error:
        raise UserError("Give a list of prompts, each a string, a list of token ids or a list of messages") from error
    tools = [] if rules.tool_choice == "none" else rules.tools or []
    if tools:
        check_takes_tools(dialect.replies)
    wanted = Wanted(
        form=rules.schema,
        functions=list(map(_offered, tools)),
        calls="required" if rules.tool_choice == "required" else "auto",
        only=None if rules.tool_choice in ("none", "auto", "required") else rules.tool_choice,
    )
    variables = {**(rules.chat_template_kwargs or {}), **({"tools": list(tools)} if tools else {})}
    text = dialect.tokenizer.render_chat(prompt, variables=variables)
    grammar, reading = dialect.expect(text, wanted)
    vocabulary, kept = dialect.vocabulary, params.keep_special_tokens
    hidden = [x for x in reading.markers if vocabulary.added.get(x) in vocabulary.special and x not in kept]
    return Question(
        dialect.tokenizer.encode(text, add_special_tokens=False),
        dataclasses.replace(params, starts_text=grammar is None, keep_special_tokens=[*kept, *hidden]),
        adapter,
        grammar and dialect.grammars.start(grammar),
        reading,
        hidden if params.skip_special_tokens else (),
    )


def answer_all(engine: Engine, questions: Sequence[Question]) -> Iterator[Completion]:
    """In one continuous batch. Each is given once it and all before it have ended."""
    with _submitted(engine, questions) as queues:
        for question, updates in zip(questions, queues, strict=True):
            while not (updates and updates[-1].finish_reason):
                engine.step()
            yield _Pieces(question).add(updates)
        _settle(engine)


def stream(engine: Engine, question: Question, stopped: Callable[[], bool] = lambda: False) -> Iterator[Completion]:
    """Between two steps, it ends early if it is `stopped`."""
    pieces = _Pieces(question)
    with _submitted(engine, [question]) as (updates,):
        while not stopped():
            if not updates:
                engine.step()
                continue
            yield (piece := pieces.add([updates.popleft()]))
            if piece.finish_reason:
                break
    _settle(engine)


def _plain_question(
    dialect: Dialect, prompt: Any, params: SamplingParams, adapter: str | None, rules: ReplyRules
) -> Question:
    if rules.tools or rules.chat_template_kwargs:
        raise UserError("tools and chat_template_kwargs need the chat template; give the prompt as a list of messages")
    ids = dialect.tokenizer.encode(prompt) if isinstance(prompt, str) else [operator.index(token) for token in prompt]
    follower = None if rules.schema is None else dialect.grammars.start(Grammar(as_grammar(rules.schema)))
    return Question(ids, params, adapter, follower)


def _offered(tool: Any) -> Offered:
    function = read_tool(tool).get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("Each of tools must be a dict with a function's name, and its parameters as a JSON schema")
    return Offered(function["name"], function.get("parameters"), bool(tool.get("function", tool).get("strict")))


@contextlib.contextmanager
def _submitted(engine: Engine, questions: Sequence[Question]) -> Iterator[list[collections.deque[Update]]]:
    """The updates of each. After a refused prompt or Ctrl-C, the next call starts with an empty queue."""
    queues = [collections.deque[Update]() for _ in questions]
    with contextlib.ExitStack() as ending:
        for (prompt, params, adapter, follower, *_), updates in zip(questions, queues, strict=True):
            constraint = follower and _LocalConstraint(follower)
            ending.callback(engine.abort, engine.submit(prompt, params, updates.append, constraint, adapter))
        yield queues


def _settle(engine: Engine) -> None:
    """Collects the step that was launched before the last answer was known to have ended."""
    while engine.busy and not any(rank.running or rank.waiting for rank in engine.schedulers):
        engine.step()


class _LocalConstraint:
    """A `Constraint` whose grammar runs on the engine's thread, since the caller wrote it."""

    ready = True

    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    def poll(self, wait: bool) -> None:
        pass

    def fill_mask(self, mask: np.ndarray) -> None:
        self._follower.fill_mask(mask)

    def accept(self, token: int) -> None:
        self._follower.accept(token)


class _Pieces:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._splitter = question.reading and Splitter(question.reading)
        self._calls: list[Call] = []

    def add(self, updates: Sequence[Update]) -> Completion:
        last, text = updates[-1], "".join(update.text for update in updates)
        if last.error:
            raise UserError(last.error)
        parts = self._splitter.add(dataclasses.replace(last, text=text)) if self._splitter else Parts("", text, [])
        self._calls += parts.calls
        for marker in self._question.hidden:
            text = text.replace(marker, "")
        return Completion(
            text=text,
            content=parts.content,
            reasoning=parts.reasoning,
            tool_calls=[call.as_tool_call() for call in joined(self._calls)] if last.finish_reason else [],
            tokens=[token for update in updates for token in update.tokens],
            prompt_token_ids=self._question.prompt,
            prompt_tokens=updates[0].prompt_logprobs,
            cached_tokens=last.cached_tokens,
            finish_reason=last.finish_reason,
        )
