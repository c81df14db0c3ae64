"""`plan` with a load, several platforms, another engine or a recipe."""

import json
import shlex

import pytest

from pagedmoe.cli import finetune, serve
from pagedmoe.cli.main import main
from pagedmoe.cli.parsing import parse_flags
from support.tiny import tiny_model

MODEL = "--model=qwen3-8b"
LOAD = "--request_rate=12", "--input_len=500", "--output_len=40", "--ttft_ms=500", "--tpot_ms=22"


def plan(capsys, *flags):
    assert main(["plan", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def workload(tmp_path, prompts, rates):
    path = tmp_path / "w.yaml"
    path.write_text(
        f"input_len: 500\noutput_len: 40\nnum_prompts: {prompts}\nrequest_rates: {rates}\ngoodput: {{ttft: 1000}}"
    )
    return f"--workload={path}"


def test_a_rate_goes_on_whatever_the_count_of_prompts(tmp_path, capsys):
    flags = MODEL, "--platform=gpu-a100-1"
    few, many = (plan(capsys, *flags, workload(tmp_path, count, [5, 26]))["result"] for count in (8, 2000))
    assert (few["points"], few["capacity"]) == (many["points"], many["capacity"])
    light, heavy = few["points"]
    most = few["capacity"]["within_target"]
    assert light["request_goodput"] == pytest.approx(5) and heavy["median_ttft_ms"] > 10_000
    assert 5 < most["request_throughput"] < heavy["request_throughput"] < 26 and most["p90_ttft_ms"] <= 1000
    burst = plan(capsys, *flags, workload(tmp_path, 8, [26]), "--nosteady")["result"]
    assert burst["points"][0]["p90_ttft_ms"] < 1000 and "capacity" not in burst
    assert main(["plan", *flags, workload(tmp_path, 8, [26]), "--nosteady"]) == 0
    assert not {"grows", "slow"} & set(capsys.readouterr().out.split())


def test_platforms_are_ranked_by_the_cost_of_the_machines_that_carry_the_load(capsys):
    answer = plan(capsys, MODEL, "--platform=gpu-h100-1,gpu-a100-1,gpu-l40s-1", *LOAD)
    options = answer["options"]
    assert [one["monthly_cost"] for one in options] == sorted(
        x["machines"] * (x["price_per_hour"] * 720) for x in options
    )
    assert [one["platform"] for one in answer["left_out"]] == ["gpu-l40s-1"] and "TPOT" in str(answer["left_out"])
    for option in options:
        assert option["machines"] - 1 < 12 / option["rate_per_machine"] <= option["machines"]
        _, command, *flags = shlex.split(option["command"])
        parse_flags(serve.FLAGS, flags)
        assert (command, serve.FLAGS.model) == ("serve", "Qwen/Qwen3-8B")
        share = f"--request_rate={12 / option['machines']}", f"--max_num_seqs={serve.FLAGS.max_num_seqs}"
        (point,) = plan(capsys, MODEL, f"--platform={option['platform']}", *LOAD, *share)["result"]["points"]
        assert point["p90_ttft_ms"] <= 500 and point["p90_tpot_ms"] <= 22


def test_another_engine_has_its_own_command_and_range_and_a_provider_its_own_machines(capsys):
    flags = MODEL, "--platform=gpu-h100-2,tpu-v5e-1,cpu", *LOAD, "--engine=vllm", "--max_num_seqs=32"
    answer = plan(capsys, *flags, "--provider=nebius spot")
    (option,) = answer["options"]
    assert option["command"].startswith("vllm serve Qwen/Qwen3-8B --") and "--max-num-seqs 32" in option["command"]
    assert (option["provider"], option["price_per_hour"]) == ("Nebius spot", 4.3)
    assert option["machines_range"][0] <= option["machines"] <= option["machines_range"][1]
    assert ["no price from" in one["why_not"] for one in answer["left_out"]] == [True, True]
    assert main(["plan", *flags]) == 0
    text = capsys.readouterr().out
    assert all(words in text for words in ("a month", "No runs of vLLM on a CPU", "It does not fit", "published runs"))


def test_a_machine_that_fits_but_is_too_slow_says_so_and_what_would_do(capsys):
    flags = MODEL, *LOAD, "--request_rate=1"
    fixes = plan(capsys, *flags, "--platform=gpu-l40s-1")["fixes"]
    assert fixes[0].startswith("use --platform=") and "--weight_dtype=int8" in fixes[1]
    assert not plan(capsys, *flags, fixes[0].split()[1])["fixes"]
    assert main(["plan", *flags, "--platform=gpu-l40s-1"]) == 0
    assert "too slow" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--config", "--workload"])
def test_a_recipe_is_a_job(tmp_path, capsys, flag):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model("granite")[0]))
    recipe = (
        f"model: {tmp_path / 'config.json'}\nsteps: 7\nmax_length: 32\nlora_rank: 4\noutput_dir: run\ndtype: float32"
    )
    (tmp_path / "recipe.yaml").write_text(recipe)
    options = plan(capsys, f"{flag}={tmp_path / 'recipe.yaml'}", "--platform=gpu-h100-1,gpu-rtx3090")["options"]
    assert [one["job_cost"] for one in options] == sorted(one["hours"] * one["price_per_hour"] for one in options)
    parse_flags(finetune.FLAGS, shlex.split(options[0]["command"])[2:])
    assert (finetune.FLAGS.steps, finetune.FLAGS.lora_rank, finetune.FLAGS.dtype) == (7, 4, "float32")


def test_a_provided_recipe_needs_no_download_and_says_what_it_assumes(capsys, caplog):
    assert main(["plan", "--workload=qwen3-8b", "--platform=gpu-h100-1"]) == 0
    assert "1,000 steps" in capsys.readouterr().out and "leaves its steps to the data" in caplog.text


def test_a_file_of_flags_still_configures_it(tmp_path, capsys):
    (tmp_path / "flags.yaml").write_text("model: qwen3-8b\nplatform: gpu-h100-1\nworkload: cpu-lora")
    assert plan(capsys, f"--config={tmp_path / 'flags.yaml'}")["result"]["workload"]["name"] == "cpu-lora"
