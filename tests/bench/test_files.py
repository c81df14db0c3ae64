import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.compare.bench.prompts import Prompts
from pagedmoe.compare.results import Point, Result, read_result, write_result
from pagedmoe.compare.workloads import Finetuning, Serving, read_workload
from pagedmoe.configs import config_names
from pagedmoe.models.weights.source import DEFAULT_MODEL, open_model
from support.tiny import write_tiny_model

LENGTHS = "input_len: 8\noutput_len: 4\n"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return open_model(str(write_tiny_model(tmp_path_factory.mktemp("tiny"), "granite"))).tokenizer


def test_every_provided_workload_reads_by_name_and_by_path_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in config_names("workloads"):
        assert read_workload(name) == read_workload(f"configs/workloads/{name}.yaml")
    study = read_workload("study-lora")
    assert isinstance(study, Finetuning)
    assert (study.step_tokens, study.recipe().learning_rate, study.recipe().lora.lora_rank) == (8 * 922, 1e-4, 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_workload_as_people_write_it(tmp_path, encoding):
    path = tmp_path / "mine.yaml"
    path.write_text(
        f"```yaml\nname:\xa0no\n{LENGTHS}request_rates: .inf, 1e1, 2\nseed: 010\nrepeats:\nprompts: a.txt\n```",
        encoding,
        newline="\r\n",
    )
    assert read_workload(str(path)) == Serving(
        name="no", input_len=8, output_len=4, request_rates=(2, 10, math.inf), seed=10, prompts=str(tmp_path / "a.txt")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input_length: 8\noutput_len: 4", "unknown key input_length; did you mean input_len?"),
        (LENGTHS + "goodput: {tfft: 5}", "unknown key goodput.tfft; did you mean ttft?"),
        ("input_len: 8", "lacks the key output_len"),
        (LENGTHS + "input_len: 9", "line 3 is not valid YAML: input_len is set twice"),
        (LENGTHS + "request_rates: [1, 0]", "request_rates.1 is '0'"),
        (LENGTHS + "request_rates: [nan]", "request_rates.0 is 'nan'"),
        (LENGTHS + "repeats: yes", "repeats is 'yes'"),
        (LENGTHS + "kind: train", "use serve or finetune"),
        ("steps: 5\nmax_length: 8\nmean_length: 9", "must be at most max_length"),
        ("steps: 5\nbatch_size: 4\nmicro_batch_size: 3", "does not divide batch_size=4"),
        (LENGTHS + "goodput:\n\tttft: 5", "line 4 is not valid YAML: it has a tab"),
        ("- 1", "must hold lines of the form"),
    ],
)
def test_a_bad_workload_is_named(tmp_path, text, message):
    (path := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        read_workload(str(path))


def test_a_result_is_strict_json_that_reads_back_and_has_a_version(tmp_path):
    workload, path = Serving(input_len=8, output_len=4), tmp_path / "new" / "result.json"
    result = Result(kind="measured", model="é", workload=workload, points=[Point(request_rate=math.inf, completed=1)])
    write_result(result, path)
    values = json.loads(path.read_bytes(), parse_constant=pytest.fail)
    assert (values["version"], values["points"][0]["request_rate"], read_result(path)) == (1, "inf", result)
    for change, message in [({"version": 2}, "upgrade"), ({"format": None}, "not a result"), ({"points": []}, "needs")]:
        path.write_text(json.dumps(values | change))
        with pytest.raises(UserError, match=message):
            read_result(path)


@given(st.integers(2, 3000), st.integers(0, 1000), st.sampled_from(["text", "random"]))
def test_a_prompt_has_exactly_its_length(tokenizer, length, seed, origin):
    prompt = Prompts(origin, tokenizer).make(length, np.random.default_rng(seed), seed)
    assert (len(prompt.encode()) + 1 if origin == "text" else len(prompt)) == length


@pytest.mark.granite
def test_prompts_have_exactly_their_length_in_a_real_tokenizer():
    tokenizer, generator = open_model(DEFAULT_MODEL).tokenizer, np.random.default_rng(0)
    prompts, lengths = Prompts("text", tokenizer), [*range(1, 200), 4096, 15360]
    assert [len(tokenizer.encode(prompts.text(length, generator, length))) for length in lengths] == lengths


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffOne, two.\r\n\r\n \r\nThree.\r\n"),
        ("a.jsonl", '{"id": "7", "prompt": "One, two."}\n{"messages": [{"role": "user", "content": "Three."}]}'),
        ("a.csv", 'id,prompt\n1,"One, two."\n2,Three.\n'),
    ],
)
def test_a_users_prompts_are_the_only_text(tokenizer, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    prompts = Prompts(str(tmp_path / name), tokenizer)
    *whole, _ = prompts.text(100, np.random.default_rng(0)).split("\n\n")
    assert (set(whole), prompts.repeated) == ({"One, two.", "Three."}, True)
