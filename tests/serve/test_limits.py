"""What one request may hold, and the workers that bound what it may cost. None of it needs an engine."""

import contextlib
import dataclasses
import json
import operator
import os
import signal

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.serve import UserError
from pagedmoe.serve import request_limits as limits
from pagedmoe.serve.http import fields
from pagedmoe.serve.http.chat import prepare_chat
from pagedmoe.serve.http.completions import prepare_completion
from pagedmoe.serve.http.errors import ApiError
from pagedmoe.serve.http.masks import Masks, RemoteConstraint
from pagedmoe.serve.http.messages.request import CountRequest, MessagesRequest, count_tokens, prepare_message
from pagedmoe.serve.http.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from pagedmoe.serve.http.reader import Reader, read
from pagedmoe.serve.http.responses.request import ResponsesRequest, prepare_response
from pagedmoe.serve.http.served_models import ServedModels
from pagedmoe.serve.http.token_routes import detokenize, tokenize
from pagedmoe.serve.http.warming import warm_up
from pagedmoe.serve.http.workers import Allowance, Workers
from pagedmoe.serve.text.grammar import Grammar
from support import worker_jobs
from support.serving import TEMPLATE, write_chat_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "chat": (ChatRequest, prepare_chat, {"messages": HELLO}),
    "text": (CompletionRequest, prepare_completion, {"prompt": "Hi"}),
    "messages": (MessagesRequest, prepare_message, {"messages": HELLO, "max_tokens": 1}),
    "count": (CountRequest, count_tokens, {"messages": HELLO}),
    "responses": (ResponsesRequest, prepare_response, {"input": HELLO}),
    "tokenize": (TokenizeRequest, tokenize, {"messages": HELLO}),
    "detokenize": (DetokenizeRequest, detokenize, {"tokens": [1]}),
}

texts = st.text('a"\\[]{},: é', max_size=6)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts | st.sampled_from([10**400, 2**63, "user"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    template = TEMPLATE + "{{ reasoning_effort }}{# <tool_call><function=f><parameter=a> #}"
    write_chat_tokenizer(folder, template, ["<think>", "</think>", "<tool_call>", "</tool_call>"], special=True)
    return Reader(
        models=ServedModels(["tiny"], "tiny", 2**21),
        tokenizers={None: Tokenizer.read(folder, Config({}, "config"))},
        sampling_defaults={},
        model_ids=272,
        max_model_len=2**21,
        capacity=2**20,
    )


def answer(reader, route, given):
    kind, handle, base = ROUTES[route]
    return read(reader, None, kind, handle, json.dumps(base | given).encode())


def measure(value):
    """Its levels of nesting, its objects, lists and keys, and its values. An empty list or object counts as one."""
    if not isinstance(value, list | dict):
        return 0, 0, 0
    parts = [measure(item) for item in (value.values() if isinstance(value, dict) else value)] or [(0, 0, 0)]
    depths, structures, counts = zip(*parts, strict=True)
    return 1 + max(depths), 1 + len(value) * isinstance(value, dict) + sum(structures), len(parts) + sum(counts)


@given(values, st.booleans(), st.sampled_from([None, 1]))
def test_the_shape_is_counted_exactly_whatever_the_strings_hold(value, escaped, indent):
    body = json.dumps([value], ensure_ascii=escaped, indent=indent).encode()
    for name, count in zip(["MAX_DEPTH", "MAX_STRUCTURES", "MAX_VALUES"], measure([value]), strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(limits, name, count)
            limits.check_shape(body)
            patch.setattr(limits, name, count - 1)
            with pytest.raises(UserError, match=f"has {count:,} .* the limit is {count - 1:,}"):
                limits.check_shape(body)


@given(st.text('"\\[]{},:a1', max_size=20).map(str.encode) | st.binary(max_size=20))
def test_bytes_that_are_no_request_get_a_400(body):
    with pytest.raises(ApiError) as refusal:
        CompletionRequest.parse(body)
    assert refusal.value.status == 400


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=100)
@given(data=st.data())
def test_any_value_in_any_field_is_served_or_refused_in_one_short_line(reader, route, data):
    given = data.draw(st.dictionaries(st.sampled_from(list(ROUTES[route][0].model_fields)), values, max_size=2))
    try:
        assert answer(reader, route, given)[0]
    except (ApiError, UserError) as refusal:
        error = ApiError.of(refusal)
        assert error.status in (400, 404) and len(error.response("/").body) < 2000


KINDS = ["message", "text", "thinking", "tool_use", "tool_result", "reasoning", "function_call", "custom_tool_call"]
KINDS += ["function_call_output", "function", "custom", "namespace", "allowed_tools", "tool", "incomplete", "assistant"]
KEYS = ["role", "content", "name", "arguments", "input", "output", "tools", "format", "status", "definition", "summary"]
items = st.recursive(
    scalars | st.sampled_from(KINDS),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.fixed_dictionaries({"type": st.sampled_from(KINDS)}, optional=dict.fromkeys(KEYS, inner))
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(item=items)
def test_any_item_block_or_tool_is_served_or_refused(reader, item):
    blocks = [{"messages": [{"role": role, "content": [item]}]} for role in ("user", "assistant")]
    others = [{"tools": [item]}, {"tool_choice": item}]
    for route, cases in {"messages": blocks + others, "responses": [{"input": [item]}, *others]}.items():
        for case in cases:
            try:
                assert answer(reader, route, case)[0].prompts
            except (ApiError, UserError) as refusal:
                assert ApiError.of(refusal).status == 400


def test_a_request_overrides_the_servers_template_variables(reader):
    reader = dataclasses.replace(reader, template_defaults={"enable_thinking": True})

    def ending(route, **given):
        return reader.tokenizers[None].decode(
            answer(reader, route, given)[0].prompts[0][-2:], skip_special_tokens=False
        )

    assert [ending(route) for route in ("chat", "messages", "responses")] == ["<think>\n"] * 3
    assert ending("chat", chat_template_kwargs={"enable_thinking": False}) == "</think>\n"
    assert ending("messages", thinking={"type": "disabled"}) == "</think>\n"


KEYWORDS = ["type", "properties", "required", "enum", "const", "anyOf", "$ref", "pattern", "maxLength", "minimum", "a"]
schemas = st.recursive(
    scalars | st.sampled_from(["string", "#", "#/properties/a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(schemas, schemas)
def test_any_schema_of_a_forced_tool_gives_a_grammar_or_a_refusal_and_a_parser(reader, whole, part):
    parameters = {"properties": {"a": part}} | (whole if isinstance(whole, dict) else {})
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    with contextlib.suppress(UserError):
        assert answer(reader, "chat", {"tools": tools, "tool_choice": "required"})[0].grammar
    call = "<function=f><parameter=a>1</parameter></function>"
    _, (found,) = reader.dialect(None).replies.tools.read(call, {"f": parameters})
    assert json.loads(found.arguments)["a"] in (1, "1")


def nested(depth):
    return [] if depth == 1 else [nested(depth - 1)]


@pytest.mark.parametrize(
    ("route", "limit", "make"),
    [
        ("text", limits.MAX_DEPTH, lambda n: {"metadata": nested(n - 1)}),
        ("text", limits.MAX_PROMPTS, lambda n: {"prompt": [[1]] * n}),
        ("text", limits.MAX_TOKENS, lambda n: {"prompt": [[1] * (n - 9), [2] * 9]}),
        ("text", limits.MAX_STOP_TOKENS, lambda n: {"stop_token_ids": [1] * n}),
        ("text", limits.MAX_BIASES, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
        ("text", limits.MAX_CHOICES, lambda n: {"guided_choice": ["a"] * n}),
        ("text", limits.MAX_GRAMMAR_LENGTH, lambda n: {"guided_regex": "a" * n}),
        ("text", limits.MAX_REPEATED_LENGTH, lambda n: {"prompt": "a" * -(-n // 128), "n": 128, "echo": True}),
        ("chat", limits.MAX_MESSAGES, lambda n: {"messages": HELLO * n}),
        ("chat", limits.MAX_TOOLS, lambda n: {"tools": [{"function": {"name": "f"}}] * n}),
        ("tokenize", limits.MAX_TOKENS, lambda n: {"messages": None, "prompt": "a" * (n - 1)}),
    ],
)
def test_a_limit_admits_its_own_size_and_names_itself_past_that(reader, route, limit, make):
    assert answer(reader, route, make(limit))[0]
    with pytest.raises((ApiError, UserError), match=f"{limit:,}|{limit}"):
        answer(reader, route, make(limit + 1))


def test_reasoning_effort_reaches_the_template(reader):
    (prompt,) = answer(reader, "chat", {"reasoning_effort": "xhigh"})[0].prompts
    assert bytes(prompt[-5:].tolist()) == b"xhigh"


def test_made_up_names_cannot_fill_the_log(reader, caplog):
    ignored = fields.IgnoredFields()
    for prefix in "ab":
        ignored.report(answer(reader, "text", {f"{prefix}{n}{'x' * 999}": 1 for n in range(300)})[1])
    assert len(caplog.records) == fields.MAX_LOGGED and max(map(len, caplog.messages)) < 150


@pytest.fixture(scope="module")
def workers():
    return Workers("context", operator.not_, Allowance(seconds=0.2, memory=32 * 2**20))


def run(workers, job, *arguments):
    worker = workers.take()
    try:
        return worker.call(job, *arguments)
    finally:
        workers.give_back(worker)


@pytest.mark.parametrize("job", [worker_jobs.spin, worker_jobs.hoard, worker_jobs.crash])
def test_a_worker_that_overspends_or_crashes_costs_only_its_request(workers, job):
    with pytest.raises(UserError, match=r"0\.2 s \(--request_cpu_seconds\) or 32\.00MiB"):
        run(workers, job)
    assert run(workers, worker_jobs.identify)[0] is str


def test_a_worker_is_used_again_after_a_refusal_and_waiting_costs_it_nothing(workers):
    before = run(workers, worker_jobs.identify)
    with pytest.raises(UserError, match="no"):
        run(workers, worker_jobs.fail, UserError("no"))
    with pytest.raises(RuntimeError, match="KeyError"):
        run(workers, worker_jobs.fail, KeyError())
    run(workers, worker_jobs.sleep, 0.3)
    assert run(workers, worker_jobs.identify) == before


def test_workers_are_replaced_after_they_and_their_parent_were_killed(workers):
    _, worker, parent = run(workers, worker_jobs.identify)
    for process in (worker, parent):
        os.kill(process, signal.SIGKILL)
    workers._parent.wait()
    assert workers._idle[-1].connection.poll(10)
    assert run(workers, worker_jobs.identify)[2] != parent


def test_a_grammar_that_hangs_is_not_waited_for_and_one_that_dies_is_the_requests_error(reader):
    workers = Workers(dataclasses.replace(reader, _dialects={}), warm_up, Allowance())
    worker = workers.take()
    assert not worker.call(worker_jobs.has_imported, "jax")
    process = psutil.Process(worker.call(worker_jobs.identify)[1])
    constraint = RemoteConstraint(Masks(worker, Allowance(), 1, "tiny", Grammar('start: "abc"')), 0)
    constraint.accept(ord("a"))
    process.suspend()
    constraint.poll(wait=True)
    assert not constraint.ready
    process.resume()
    constraint.fill_mask(mask := np.full(9, -1, np.int32))
    assert np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist() == [ord("b")]
    process.kill()
    constraint.accept(ord("b"))
    with pytest.raises(UserError, match="simplify its schema"):
        constraint.fill_mask(mask)
