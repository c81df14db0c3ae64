import json

import pytest

from pagedmoe.models.config import Config
from pagedmoe.models.tokenizer import Tokenizer
from pagedmoe.paging.errors import UserError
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
        ("{% for %}", "chat template"),
    ],
)
def test_a_template_that_cannot_render_says_why(template, message, tmp_path):
    with pytest.raises(UserError, match=message):
        tokenizer(tmp_path, template=template).encode_chat([{"role": "user", "content": "Hi"}])
