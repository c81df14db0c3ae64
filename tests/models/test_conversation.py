"""The reading of a conversation that training, the Python API and the server share."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.models.hf.messages import read_message, read_tool
from support import templates

USER = {"role": "user", "content": "Hi"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    template = "{# tool_calls #}{{ [messages, tools] | tojson }}"
    tokenizer = templates.tokenizer_with(tmp_path_factory.mktemp("echo"), template)
    return lambda messages, **variables: json.loads(tokenizer.render_chat(messages, variables=variables))


def test_another_role_is_taken_only_from_python_and_if_the_template_writes_it(echo, tmp_path):
    wizard = {"role": "wizard", "content": "Hi"}
    assert echo([wizard])[0] == [wizard]
    users_only = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(UserError, match="In message 2, the role is 'wizard'"):
        templates.tokenizer_with(tmp_path, users_only).render_chat([USER, wizard])
    with pytest.raises(UserError, match="the role is 'wizard'"):
        templates.tokenizer_with(tmp_path, "{{ messages }}").conversation([wizard])


def test_every_caller_gives_the_template_one_form(echo):
    parts = [{"type": "text", "text": "A"}, {"type": "refusal", "refusal": "B"}]
    sent = [
        {"role": "developer", "content": parts, "name": None},
        {"role": "assistant", "thinking": "C", "tool_calls": [{"id": "", "name": "f", "arguments": '{"a": 1}'}]},
        {"role": "tool", "content": {"é": 1}, "own": 2},
    ]
    thought = dict.fromkeys(["reasoning", "reasoning_content", "thinking"], "C")
    assert echo(sent, tools=[{"strict": True, "name": "f", "description": None}]) == [
        [
            {"role": "system", "content": "A\nB"},
            {"role": "assistant", "content": "", "tool_calls": [CALL], **thought},
            {"role": "tool", "content": '{"é": 1}', "own": 2},
        ],
        [{"type": "function", "function": {"name": "f"}}],
    ]


@pytest.mark.parametrize("late", ["{{ raise_exception('System message must be at the beginning') }}", ""])
def test_a_late_system_message_joins_its_neighbour_if_the_template_refuses_or_drops_it(tmp_path, late):
    each = (
        "{% if m.role == 'system' and not loop.first %}" + late + "{% else %}[{{ m.role }} {{ m.content }}]{% endif %}"
    )
    tokenizer = templates.tokenizer_with(tmp_path, "{% for m in messages %}" + each + "{% endfor %}")
    roles = "system system user system assistant system developer user user assistant tool system assistant system"
    messages = [{"role": role, "content": chr(ord("a") + n)} for n, role in enumerate(roles.split())]
    assert tokenizer.render_chat(messages).replace("\n\n", "+") == (
        "[system a+b][user c+d][assistant e][user f+g+h][user i][assistant j][tool k+l][assistant m][user n]"
    )
    prompt, answer = tokenizer.conversation(messages).turn(4)
    assert (prompt, answer) == (tokenizer.render_chat(messages[:4]), "[assistant e]")


def test_a_template_that_writes_a_late_system_message_gets_it_as_it_is(echo):
    messages = [USER, {"role": "system", "content": "Be brief"}]
    assert echo(messages)[0] == messages


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("Hi", "an object with a role"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "a part has the type 'image_url'"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}, "a tool call's arguments .* JSON"),
        ({"role": "assistant", "tool_calls": 1}, "tool_calls must be a list"),
    ],
)
def test_a_bad_message_is_named(echo, message, complaint):
    with pytest.raises(UserError, match=f"In message 2, {complaint}"):
        echo([USER, message])


KEYS = st.sampled_from(["content", "reasoning", "tool_calls", "function", "name", "arguments", "type", "text"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "text", "{}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_reading_twice_changes_nothing_and_never_crashes(value):
    assert read_tool(read_tool(value)) == read_tool(value)
    try:
        message = read_message({"role": "assistant"} | value)
    except UserError:
        return
    assert read_message(message) == message


@pytest.mark.parametrize(("name", "start"), [("QWEN3", "</think>"), ("GEMMA4", "<turn>model\n")])
def test_a_continued_prompt_ends_with_the_message_whatever_it_says(tmp_path, name, start):
    tokenizer = templates.tokenizer_with(tmp_path, getattr(templates, name))

    @given(st.lists(st.sampled_from(["end", "<end>", ">", "model", " ", "\n"]), max_size=3).map("".join))
    def check(content):
        text = tokenizer.conversation([USER, {"role": "assistant", "content": content}]).continued()
        assert text.endswith(start + (content.strip() if name == "GEMMA4" else content))

    check()


def test_a_message_that_the_template_drops_cannot_be_continued(tmp_path):
    with pytest.raises(UserError, match="continue_final_message needs"):
        templates.tokenizer_with(tmp_path, "Hi").conversation([USER]).continued()


@pytest.mark.parametrize(("content", "end"), [("", "2;"), ("Wait.", "2;Wait.<end>\n<turn>model\n<turn>thought")])
def test_a_closed_turn_is_followed_by_the_models_header(tmp_path, content, end):
    messages = [USER, {"role": "assistant", "content": content, "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
    assert templates.tokenizer_with(tmp_path, templates.GEMMA4).render_chat(messages).endswith(end)
