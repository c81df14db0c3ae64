"""Which paths may be a bucket's URL."""

import json

import pytest

from pagedmoe.cli.main import main
from pagedmoe.common.errors import UserError
from pagedmoe.models.lora import run_folder
from pagedmoe.serve.engine import Engine
from pagedmoe.train import evaluate
from support.bucket import mock_bucket
from support.tiny import write_tiny_model


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "model", "granite")
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "1 + 1", "completion": "2"}))
    return mock_bucket(monkeypatch)


@pytest.mark.parametrize(
    "command",
    [
        "bench --model=model --workload=chat --output",
        "check --full --output_dir",
        "compare --config=gemma4-31b --output_dir",
        "compare --config=gemma4-31b --results",
        "finetune --config",
        "generate --prompt=a --model",
        "generate --prompt=a --model=model --tokenizer",
        "generate --prompt=a --model=model --routing_trace",
        "replay --trace=absent --output",
    ],
)
def test_a_url_is_not_taken_for_a_folder_of_this_machine(command, tmp_path, capsys):
    assert main(f"{command}=gs://bucket/x".split()) == 1
    assert f"{command.split()[-1]}=gs://bucket/x is a URL" in capsys.readouterr().err
    assert not (tmp_path / "gs:").exists()


def test_nor_is_one_that_has_lost_a_slash(tmp_path, capsys):
    assert main(["finetune", "--model=model", "--data=data.jsonl", "--output_dir=gs:/bucket/run"]) == 1
    assert "gs:/bucket/run lacks a slash" in capsys.readouterr().err and not (tmp_path / "gs:").exists()


@pytest.mark.parametrize(
    "command",
    ["generate --prompt=a --model", "generate --prompt=a --model=model --adapter", "eval --model=model --data"],
)
def test_the_address_of_a_page_is_refused_with_what_to_give(command, capsys):
    assert main(f"{command}=https://example.org/owner/name".split()) == 1
    assert "on the hub, its id such as owner/name" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["model", "workload"])
def test_a_tilde_before_no_user_is_a_path_that_does_not_exist(flag, capsys):
    assert main(["plan", "--model=model", "--platform=cpu", f"--{flag}=~models/x"]) == 1
    assert "~models/x" in capsys.readouterr().err


def test_a_bucket_is_listed_afresh(bucket, monkeypatch):
    list_now = bucket.ls

    def list_as_gcsfs_does(path, **how):
        if path not in bucket.dircache:
            bucket.dircache[path] = list_now(path, **how)
        return bucket.dircache.get(path) or list_now(path, **how)

    monkeypatch.setattr(bucket, "ls", list_as_gcsfs_does)
    for step in range(3):
        bucket.pipe(f"gs://bucket/run/{step}", b"")
        assert len(list(run_folder.run_path("gs://bucket/run").iterdir())) == step + 1


@pytest.mark.parametrize("refusal", [None, OSError("Forbidden"), FileNotFoundError("bucket")])
def test_eval_finds_out_before_its_work_whether_it_may_write_to_a_bucket(bucket, monkeypatch, refusal):
    def fail(*arguments, **options):
        raise refusal or UserError("the work began")

    monkeypatch.setattr(Engine, "load", fail)
    if refusal:
        monkeypatch.setattr(bucket, "open", fail)
    expected = r"Cannot write --output=\S+ \((Forbidden|not found: bucket)\)" if refusal else "the work began"
    with pytest.raises(UserError, match=expected):
        evaluate(model="model", data="data.jsonl", output="gs://bucket/answers.jsonl")
    assert not bucket.store
