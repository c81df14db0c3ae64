"""What a user is told who gives another tool's option."""

import re

import pytest

from pagedmoe import train
from pagedmoe.cli import finetune, generate, serve
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.common import suggestions
from pagedmoe.common.errors import UserError
from pagedmoe.serve import LLM


@pytest.mark.parametrize(
    ("command", "arguments", "words"),
    [
        (finetune, "--max_steps=5", "did you mean steps?"),
        (finetune, "--save_steps 5", "did you mean checkpoint_every?"),
        (finetune, "--gradient_accumulation_steps=4", "batch_size counts the sequences of a whole step"),
        (finetune, "--adam_beta2=0.9", "see --help"),
        (serve, "--kv-cache-dtype fp8", "did you mean kv_dtype?"),
        (serve, "-tp 2", "mesh says"),
        (serve, "--save_steps=5", "see --help"),
    ],
)
def test_a_flag_is_answered_by_its_meaning_and_for_its_command(command, arguments, words):
    with pytest.raises(UserError, match=re.escape(words)):
        parse_flags(command.FLAGS, arguments.split())


def test_a_config_file_and_python_get_the_same_advice(tmp_path):
    (config := tmp_path / "trl.yaml").write_text("eval_steps: 5")
    with pytest.raises(UserError, match="did you mean eval_every"):
        parse_flags(finetune.FLAGS, [f"--config={config}"])
    with pytest.raises(TypeError, match="did you mean 'eval_every'"):
        train.finetune(data="rows.jsonl", output_dir=tmp_path / "run", eval_steps=5)
    with pytest.raises(TypeError, match="'gpu_memory_utilization'; device_memory sets a budget"):
        LLM(gpu_memory_utilization=0.9)


def test_advice_names_only_options_that_exist():
    ours = {*finetune.FLAGS, *generate.FLAGS, *serve.FLAGS, "adapters"}
    named = re.findall(r"\w+_\w+", " ".join(advice for *_, advice in suggestions._DIFFERENT))
    assert ours >= {*suggestions._RENAMED, *(option for option, *_ in suggestions._DIFFERENT), *named}
