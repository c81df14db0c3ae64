import json
import pickle

import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer
from support.tiny import FIXTURES, write_tokenizer

CHATS = json.loads((FIXTURES / "chats.json").read_text())


def tokenizer(folder, config=None, **settings):
    write_tokenizer(folder, **settings)
    return Tokenizer.read(folder, Config(config or {}, "config.json"))


@pytest.mark.parametrize("case", CHATS.values(), ids=CHATS)
def test_ids_match_transformers(case, tmp_path):
    loaded = tokenizer(tmp_path, **case["settings"])
    assert loaded.encode_chat(case["messages"]) == case["chat_ids"]
    assert loaded.encode("Grüß") == case["raw_ids"]


def test_end_tokens_come_from_every_file(tmp_path):
    config = {"eos_token_id": 10, "text_config": {"eos_token_id": [11, 12]}}
    assert tokenizer(tmp_path, config).stop_ids == {10, 11, 12, 257, 259}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "--raw"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(a=true).__class__.mro() }}", "unsafe"),
        ("{% for %}", "chat template"),
    ],
)
def test_a_template_that_cannot_render_says_why(template, message, tmp_path):
    with pytest.raises(UserError, match=message):
        tokenizer(tmp_path, template=template).encode_chat([{"role": "user", "content": "Hi"}])


def with_settings(folder, adds_bos=False, **settings):
    write_tokenizer(folder, adds_bos=adds_bos)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return Tokenizer.read(folder, Config({}, "config.json"))


ADDED = {"261": {"content": "<b>", "special": True, "rstrip": True}, "260": {"content": "<a>", "special": False}}


@pytest.mark.parametrize(
    ("settings", "ids", "shown"),
    [
        ({"added_tokens_decoder": ADDED}, [260, 261, 259], "<a>"),
        ({"additional_special_tokens": ["<b>", "<a>"]}, [261, 260, 32, 259], " "),
        ({"extra_special_tokens": {"image_token": "<b>"}}, [*b"<a>", 260, 32, 259], "<a> "),
        ({"pad_token": {"content": "<a>", "__type": "AddedToken"}}, [260, *b"<b> ", 259], "<b> "),
        ({"split_special_tokens": True}, [*b"<a><b> <end>"], "<a><b> <end>"),
    ],
)
def test_tokens_that_are_only_in_the_settings_get_the_ids_of_transformers(tmp_path, settings, ids, shown):
    loaded = with_settings(tmp_path, **settings)
    assert loaded.encode("<a><b> <end>") == ids
    assert loaded.decode(ids) == shown


def test_added_tokens_in_a_file_of_their_own(tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<b>": 261, "<a>": 260, "<end>": 259}')
    assert with_settings(tmp_path).encode("<b><a><end>") == [261, 260, 259]


def test_malformed_added_tokens_are_named(tmp_path):
    with pytest.raises(UserError, match=r"added tokens .* malformed"):
        with_settings(tmp_path, added_tokens_decoder={"x": 1})


@pytest.mark.parametrize("adds_bos", [False, True])
def test_raw_text_gets_one_bos_if_the_settings_ask_for_it(tmp_path, adds_bos):
    loaded = with_settings(tmp_path, adds_bos, add_bos_token=True)
    assert loaded.encode("a") == [256, 97]
    assert loaded.encode_chat([{"role": "user", "content": "a"}]).count(256) == 1


def test_a_derived_tokenizer_has_the_other_folders_template_and_end_tokens(tmp_path):
    base, adapter = tokenizer(tmp_path), tmp_path / "adapter"
    adapter.mkdir()
    assert base.derived(adapter, [7]).stop_ids == {7, 257, 259}
    (adapter / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<turn>"}')
    (adapter / "generation_config.json").write_text('{"eos_token_id": 10}')
    derived = pickle.loads(pickle.dumps(base.derived(adapter)))
    assert derived.encode_chat([{"role": "user", "content": "a"}]) == [256, 97, 258]
    assert (derived.stop_ids, base.stop_ids) == ({10, 257, 258, 259}, {257, 259})
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<other>"}')
    with pytest.raises(UserError, match="end token that the model lacks"):
        base.derived(adapter)
