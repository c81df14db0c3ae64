"""A GGUF's own tokenizer, and `--tokenizer`."""

import json

import pytest

from pagedmoe.cli.main import main
from pagedmoe.common.errors import UserError
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.lora.files import adapter_base_model
from pagedmoe.models.weights.source import open_model
from support.gguf_files import contents, converted, write
from support.hub import stand_in_hub
from support.tiny import write_tiny_model, write_tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return contents(converted(tmp_path_factory.mktemp("granite"), "granite"))


def changed(granite, folder, more=(), **ggml):
    metadata = granite[0] | {f"tokenizer.ggml.{key}": value for key, value in ggml.items()} | dict(more)
    return str(write(folder / "model.gguf", metadata, granite[1]))


def pieces(tokenizer, text):
    return [tokenizer.compiled.id_to_token(token) for token in tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [("refact", "a Ġ Ġ 1234 ' S"), ("qwen2", "a Ġ Ġ 1 2 3 4 'S"), ("llama-bpe", "a Ġ Ġ 12 3 4 'S")],
)
def test_a_pre_tokenizer_is_known_by_its_name(pre, expected, granite, tmp_path):
    merges = ["Ġ Ġ", "1 2", "3 4", "12 34", "' S"]
    tokens = granite[0]["tokenizer.ggml.tokens"][:260] + [merge.replace(" ", "") for merge in merges]
    kinds = granite[0]["tokenizer.ggml.token_type"][:260] + [NORMAL] * len(merges)
    file = changed(granite, tmp_path, pre=pre, tokens=tokens, token_type=kinds, merges=merges, add_bos_token=False)
    assert pieces(open_model(file).tokenizer, "a  1234'S") == expected.split()


@pytest.mark.parametrize(
    ("model", "more", "expected"),
    [
        ("llama", {"scores": [-float(n == 8) for n in range(266)]}, "<s> ▁ a bc ▁ <0xC3> <0xA9> <|x|> a"),
        ("llama", {"scores": [-1000.0] * 266}, "<s> ▁ ab c ▁ <0xC3> <0xA9> <|x|> a"),
        ("gemma4", {"merges": ["b c", "a b"]}, "<s> a bc ▁ <0xC3> <0xA9> <|x|> a"),
    ],
    ids=["by score", "by order", "gemma"],
)
def test_sentencepiece_vocabularies(model, more, expected, granite, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<|x|>", "▁", "a", "b", "c", "ab", "bc", *(f"<0x{n:02X}>" for n in range(256))]
    kinds = [UNKNOWN, CONTROL, CONTROL, USER_DEFINED, *[NORMAL] * 6, *[BYTE] * 256]
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": None}
    file = changed(granite, tmp_path, model=model, tokens=tokens, token_type=kinds, **ids, **more)
    tokenizer = open_model(file).tokenizer
    assert pieces(tokenizer, "abc é<|x|>a") == expected.split()
    assert tokenizer.decode(tokenizer.encode("abc é<|x|>")) == ("abc é" if model == "gemma4" else "abc é<|x|>")


def test_end_tokens_templates_and_sampling_come_with_it(granite, tmp_path):
    tokens = [token.replace("<bos>", "<|im_end|>") for token in granite[0]["tokenizer.ggml.tokens"]]
    more = {
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "T",
        "general.sampling.temp": 0.6,
    }
    source = open_model(changed(granite, tmp_path, more, tokens=tokens, eot_token_id=259))
    assert source.tokenizer.stop_ids == {256, 257, 259}
    assert source.tokenizer.template.sources == {"default": granite[0]["tokenizer.chat_template"], "tool_use": "T"}
    assert json.loads((source.folder / "generation_config.json").read_text())["temperature"] == 0.6


def test_an_unknown_pre_tokenizer_needs_another_tokenizer(granite, tmp_path, monkeypatch):
    file = changed(granite, tmp_path, pre="tekken", eot_token_id=258)
    with pytest.raises(UserError, match=r"pre-tokenizer 'tekken' .* add --tokenizer"):
        open_model(file).tokenizer.encode("a")
    (folder := tmp_path / "tokenizer").mkdir()
    write_tokenizer(folder, template="{{ messages[0].content }}!")
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("owner/tiny", folder)
        for name, hub.reachable in (str(folder), True), ("owner/tiny", True), ("owner/tiny", False):
            tokenizer = ModelOptions(model=file, tokenizer=name).open().tokenizer
            assert tokenizer.render_chat([{"role": "user", "content": "a"}]) == "a!"
            assert tokenizer.stop_ids == {257, 258, 259}


def test_a_tokenizer_that_cannot_be_the_models_is_refused(tmp_path):
    model, folder = write_tiny_model(tmp_path / "model", "granite"), write_tiny_model(tmp_path / "other", "granite")
    (folder / "tokenizer_config.json").write_text(json.dumps({"extra_special_tokens": [f"<{n}>" for n in range(13)]}))
    for given, words in (folder, "has 273 tokens"), (tmp_path, "no tokenizer.json"), (tmp_path / "no", "not a folder"):
        with pytest.raises(UserError, match=words):
            open_model(str(model), tokenizer=str(given)).tokenizer.encode("a")


@pytest.mark.slow
def test_a_run_opens_its_gguf_and_its_tokenizer_again(granite, tmp_path, monkeypatch, capsys):
    file = changed(granite, tmp_path, pre="tekken")
    write_tiny_model(tmp_path / "original", "granite")
    (tmp_path / "data.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    monkeypatch.chdir(tmp_path)
    finetune = (
        "finetune --model=model.gguf --data=data.jsonl --output_dir=run --max_length=32 --steps=2 --dtype=float32"
    )
    assert main([*finetune.split(), "--tokenizer=original", "--stop_after=1"]) == 0
    assert main(finetune.split()) == 0
    assert adapter_base_model("run") == (file, None, str(tmp_path / "original"))
    monkeypatch.chdir(tmp_path / "run")
    assert main(["generate", "--adapter=.", "--prompt=a", "--max_tokens=1", "--dtype=float32"]) == 0
    merge = "export", "--checkpoint=.", "--merge", "--output_dir=../merged"
    assert (main(list(merge)), main([*merge, "--model=../original"])) == (1, 0)
    assert "it is a GGUF file" in capsys.readouterr().err
