"""`--help`, and the flags and Python arguments that come from an option's one declaration."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from pagedmoe.cli import bench, serve
from pagedmoe.cli.help import COMMANDS
from pagedmoe.cli.main import main
from pagedmoe.cli.options import read_options
from pagedmoe.cli.parsing import parse_flags
from pagedmoe.models.loading.options import ModelOptions
from pagedmoe.serve import LLM, UserError, api
from pagedmoe.serve.adapters import AdapterOptions
from pagedmoe.serve.http.service import ServerOptions
from pagedmoe.serve.memory.limits import EngineOptions


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses_and_each_flag_once_with_the_common_ones_first(name, capsys):
    values = importlib.import_module(f"pagedmoe.cli.{name}").FLAGS
    assert main([name, "--help"]) == 0
    _, example, common, *groups = capsys.readouterr().out.split("\n\n")
    parse_flags(values, shlex.split(example.partition(f"pagedmoe {name} ")[2]))
    values.unparse_flags()
    listed = [re.findall(r"(?m)^  --(?:\[no\])?(\w+)", group) for group in (common, *groups)]
    assert listed[0] == COMMANDS[name].common.split()
    assert sorted(flag for group in listed for flag in group) == sorted(values)


@pytest.mark.parametrize("options", [ModelOptions, EngineOptions, ServerOptions, AdapterOptions])
def test_no_flags_give_the_python_defaults(options):
    parse_flags(serve.FLAGS, [])
    assert read_options(serve.FLAGS, options) == options()


def test_flags_a_file_and_python_arguments_say_the_same(tmp_path, monkeypatch):
    given = {"device_memory": "2GiB", "kernels": "xla", "revision": "v2", "pack_experts": False, "max_num_seqs": 3}
    given["expert_placement"] = Path("routing.trace")
    model = ModelOptions(
        device_memory=2**31, kernels="xla", revision="v2", pack_experts=False, expert_placement="routing.trace"
    )
    expected = model, EngineOptions(max_num_seqs=3)
    (file := tmp_path / "flags.yaml").write_text("".join(f"{name}: {value}\n" for name, value in given.items()))
    for arguments in [f"--{name}={value}" for name, value in given.items()], [f"--config={file}"]:
        parse_flags(serve.FLAGS, arguments)
        assert (read_options(serve.FLAGS, ModelOptions), read_options(serve.FLAGS, EngineOptions)) == expected
    loads = []
    monkeypatch.setattr("pagedmoe.models.loading.options.open_model_or_run", lambda *name: name)
    monkeypatch.setattr(api.Engine, "load", lambda *arguments, **_: loads.append(arguments))
    LLM(**given)
    assert loads == [((model.model, "v2", None), *expected)]


def test_flags_take_vllms_dashed_spelling(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("max-num-seqs: 3\n")
    arguments = [
        "--max-model-len",
        "64",
        "--no-prefix-caching",
        "--kv-dtype=fp8",
        "--api-key",
        "--a-b",
        "--config",
        str(file),
    ]
    parse_flags(serve.FLAGS, arguments)
    expected = EngineOptions(max_model_len=64, prefix_caching=False, kv_dtype="fp8", max_num_seqs=3)
    assert (read_options(serve.FLAGS, EngineOptions), serve.FLAGS.api_key) == (expected, "--a-b")
    file.write_text("max-num-seqs: 3\nmax_num_seqs: 4\n")
    with pytest.raises(UserError, match="max_num_seqs twice"):
        parse_flags(serve.FLAGS, arguments)


def test_a_repeated_list_says_that_it_drops_the_earlier_ones(caplog):
    parse_flags(bench.FLAGS, ["--workload=chat,rag", "--declare=a=1", "--declare=b=2", "--seed=1", "--seed=2"])
    assert not caplog.text
    parse_flags(bench.FLAGS, ["--workload=chat", "--workload=rag"])
    assert bench.FLAGS.workload == ["rag"] and "Only the last --workload counts" in caplog.text


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--default-chat-template-kwargs=[]", "JSON object"),
        ("--adapter_dir=missing", "not a folder"),
        ("--max-loras=2", "--adapter_dir"),
    ],
)
def test_a_servers_flags_are_checked_before_its_model(flag, words, capsys):
    assert main(["serve", "--model=/missing", flag]) == 1
    assert words in capsys.readouterr().err


def test_bad_values_and_names_are_refused():
    parse_flags(serve.FLAGS, ["--request_memory=much"])
    with pytest.raises(UserError, match="--request_memory: 'much' is not a size"):
        read_options(serve.FLAGS, ServerOptions)
    with pytest.raises(UserError, match="request_cpu_seconds"):
        parse_flags(serve.FLAGS, ["--request_cpu_seconds=0"])
    with pytest.raises(TypeError, match="unexpected keyword argument 'port'"):
        LLM(port=8000)
