"""An adapter's own template and end tokens, on their way through runs and exports."""

import json
import os

import pytest

from pagedmoe.cli import finetune
from pagedmoe.cli.main import main
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.common.errors import UserError
from pagedmoe.models.loading.choice import Choice, adapter_tokenizer
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.models.weights.source import open_model
from pagedmoe.train.data import DataOptions
from pagedmoe.train.evaluation.scoring import Scoring
from pagedmoe.train.evaluation.side_by_side import EvalOptions, Evaluation
from pagedmoe.train.settings import Recipe
from support.adapters import write_tiny_adapter
from support.bucket import mock_bucket
from support.data_files import write_jsonl
from support.tiny import write_tiny_model, write_tokenizer

EOS, TURN, END = 257, 258, 259
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def base(tmp_path):
    """Its template ends turns with `<end>`, at which it does not stop."""
    folder = write_tiny_model(tmp_path / "base", "mixtral")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS, "temperature": 0.5}))
    assert END not in open_model(str(folder)).tokenizer.stop_ids
    return folder


def write_own_chat(folder, form="file"):
    write_tiny_adapter(folder, "mixtral")
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "tools"}]
    template = {"file": None, "setting": TEMPLATE, "named": named}[form]
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<turn>", "chat_template": template}))
    if form == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def exported(adapter, base, folder):
    """The tokenizers that go with its PEFT export and its merged model."""
    for name, more in ("peft", []), ("merged", ["--merge"]):
        assert (
            main(["export", f"--checkpoint={adapter}", f"--model={base}", f"--output_dir={folder / name}", *more]) == 0
        )
    return adapter_tokenizer(str(folder / "peft"), open_model(str(base))), open_model(str(folder / "merged")).tokenizer


@pytest.mark.parametrize("template_file", [False, True])
@pytest.mark.parametrize("form", ["file", "setting", "named"])
def test_a_peft_folders_template_and_end_token_reach_both_exports(form, template_file, base, tmp_path):
    write_tokenizer(base, template_file=template_file)
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<eos>"}))
    adapter, source = write_own_chat(tmp_path / "adapter", form), open_model(str(base))
    for tokenizer in adapter_tokenizer(str(adapter), source), *exported(adapter, base, tmp_path):
        assert tokenizer.render_chat(HI) == "u:Hi<turn>a:" and tokenizer.stop_ids == source.tokenizer.stop_ids | {TURN}
        assert ("tool_use" in tokenizer.template.sources) == (form == "named")
    assert json.loads((tmp_path / "merged/special_tokens_map.json").read_text()) == {"eos_token": "<turn>"}
    assert source.tokenizer.render_chat(HI).startswith("<bos>") and TURN not in source.tokenizer.stop_ids


def test_a_copy_of_the_models_tokenizer_changes_nothing(base, tmp_path):
    write_tokenizer(base)
    write_tokenizer(adapter := write_tiny_adapter(tmp_path / "adapter", "mixtral"), template_file=True)
    source = open_model(str(base))
    assert adapter_tokenizer(str(adapter), source) is source.tokenizer


def test_a_bucket_keeps_them_too(base, tmp_path, monkeypatch):
    mock_bucket(monkeypatch)
    adapter = write_own_chat(tmp_path / "adapter")
    assert main(["export", f"--checkpoint={adapter}", f"--model={base}", "--output_dir=gs://bucket/peft"]) == 0
    assert adapter_tokenizer("gs://bucket/peft", open_model(str(base))).render_chat(HI) == "u:Hi<turn>a:"


def test_an_end_token_that_the_model_lacks_is_refused(base, tmp_path):
    adapter = write_tiny_adapter(tmp_path / "adapter", "mixtral")
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    with pytest.raises(UserError, match="end token that the model lacks"):
        adapter_tokenizer(str(adapter), open_model(str(base)))


def test_a_run_that_starts_from_an_adapter_trains_with_its_template_and_records_it(base, tmp_path):
    adapter, data = write_own_chat(tmp_path / "adapter"), write_jsonl(tmp_path, [{"prompt": "Hi", "completion": "Yo"}])
    parse_flags(finetune.FLAGS, [f"--model={base}", f"--data={data}", f"--adapter={adapter}", "--dry_run"])
    job = finetune.job_from_flags()
    assert job.examples.items[0].ids.tolist() == [*b"u:Hi", TURN, *b"a:Yo", TURN]
    assert job.record(1).tuned_chat.applied_to(job.source.tokenizer).render_chat(HI) == "u:Hi<turn>a:"


def test_a_run_records_the_token_that_ends_its_turns(base, tmp_path):
    data = write_jsonl(tmp_path, [{"prompt": "Hi", "completion": "Yo"}])
    parse_flags(finetune.FLAGS, [f"--model={base}", f"--data={data}", "--dry_run"])
    assert finetune.job_from_flags().record(1).tuned_chat.stop_ids == [END]


@pytest.mark.slow
def test_a_base_model_that_is_tuned_on_chats_stops(base, tmp_path, capsys):
    data, run = write_jsonl(tmp_path, [{"prompt": "Hi", "completion": "Yo"}]), tmp_path / "run"
    flags = "--dtype=float32 --max_length=32 --batch_size=1 --steps=40 --learning_rate=0.02 --lora_targets=attention"
    tune = ["finetune", f"--model={base}", f"--data={data}", f"--output_dir={run}", *flags.split()]
    assert main([*tune, "--stop_after=20"]) == main(tune) == 0
    assert all(END in tokenizer.stop_ids for tokenizer in exported(run, base, tmp_path))
    generation = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert generation["eos_token_id"][0] == EOS and generation["temperature"] == 0.5
    capsys.readouterr()
    assert main(["generate", f"--adapter={run}", "--dtype=float32", "--prompt=Hi", "--max_tokens=8", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["token_ids"], answer["finish_reason"]) == ([*b"Yo", END], "stop")


def test_eval_reads_its_data_again_only_for_another_format_which_a_pipe_does_not_allow(base, tmp_path):
    def exams(adapter):
        reader, writer = os.pipe()
        os.write(writer, b'{"prompt": "a", "completion": "b"}')
        os.close(writer)
        with open(reader):
            options = EvalOptions(data=[f"/dev/fd/{reader}"])
            choice = Choice(ModelOptions(str(base)), True, {"own": str(adapter)})
            return Evaluation.prepare(options, choice, DataOptions(), Recipe().goal, Scoring()).exams

    shared = exams(write_tiny_adapter(tmp_path / "plain", "mixtral"))
    assert shared["own"] is shared["base"]
    with pytest.raises(UserError, match=r"own has its own chat format, so /dev/fd/\d+ is read twice"):
        exams(write_own_chat(tmp_path / "own"))
