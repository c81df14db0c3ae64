import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from pagedmoe import compare
from pagedmoe.cli.main import main
from pagedmoe.common.errors import UserError
from pagedmoe.compare.results import Result
from support.data_files import write_jsonl
from support.policies import write_trace
from support.tiny import tiny_model, write_tiny_model

GRANITE = "--model=granite-3.1-1b-a400m"


def plan(capsys, *flags):
    assert main(["plan", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_a_config_alone_is_enough(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model("gemma4")[0]))
    answer = plan(
        capsys, f"--model={tmp_path}", "--platform=gpu-rtx3090", "--workload=cpu-chat", "--price_per_hour=3.6"
    )
    result = Result.model_validate(answer["result"])
    assert (
        answer["fits"] and result.kind == "predicted" and [point.completed > 0 for point in result.points] == [True] * 3
    )
    assert answer["cost"]["per_million_output_tokens"] == pytest.approx(
        [1000 / p.output_throughput for p in result.points]
    )


def test_a_trace_narrows_the_range_of_misses(tmp_path, capsys):
    flags = GRANITE, "--platform=gpu-h100-1", "--workload=single-stream", "--resident_experts=0.5"
    flags += "--pack_experts=off", "--paging_policy=lru", "--paging_mode=cache"
    (point,) = plan(capsys, *flags)["result"]["points"]
    low, high = point["intervals"]["expert_miss_rate"]
    assert 0.2 < low == point["expert_miss_rate"] < 0.3 and high == pytest.approx(0.5, abs=0.02)

    same_experts = [(np.tile(np.arange(32.0), (24, 1, 1)), True)] * 4
    answer = plan(capsys, *flags, f"--trace={write_trace(tmp_path / 'trace', same_experts, top_k=8)}")
    (traced,) = answer["result"]["points"]
    assert (answer["routing"], traced["expert_miss_rate"], traced["intervals"]) == ("traced", 0, {})
    assert traced["output_throughput"] > point["output_throughput"]


def test_what_a_person_reads(capsys):
    assert main(["plan", "--model=gemma4-31b", "--platform=gpu-h100-2", "--workload=study-lora"]) == 0
    text = capsys.readouterr().out
    assert all(
        part in text for part in ("yes, with --mesh=", "to $22.12 (Google Cloud on demand)", "1,244 steps", "MFU")
    )
    assert "not been validated" in text and "measured" not in text


def test_the_fixes_fit(capsys):
    flags = "--model=gemma4-31b", "--workload=single-stream"
    answer = plan(capsys, *flags, "--platform=gpu-h100-1", "--dtype=float32")
    assert (answer["fits"], answer["result"], answer["fixes"][0]) == (False, None, "use --dtype=bfloat16")
    assert answer["fixes"][1:] == [f"use --weight_dtype=int{n}, which changes the answers a little" for n in (8, 4)]
    assert "weights 114.3" in answer["why_not"]
    assert plan(capsys, *flags, "--platform=gpu-h100-1")["fits"]


@pytest.mark.slow
def test_a_larger_machine_is_offered(capsys):
    flags = "--model=gemma4-31b", "--workload=cpu-lora"
    offered = [fix.split()[1].rstrip(",") for fix in plan(capsys, *flags, "--platform=tpu-v5e-1")["fixes"]]
    assert [flag.partition("=")[0] for flag in offered[:2]] == ["--platform"] * 2
    assert all(plan(capsys, *flags, "--platform=tpu-v5e-1", flag)["fits"] for flag in offered)


@pytest.mark.slow
def test_another_engine_fits_with_fewer_places_than_its_default(capsys):
    flags = "--model=qwen3.5-35b-a3b", "--platform=gpu-h100-1", "--engine=vllm", "--workload=chat"
    answer = plan(capsys, *flags)
    assert (answer["fits"], answer["fixes"][0]) == (False, "use --max_num_seqs=256")
    assert plan(capsys, *flags, "--max_num_seqs=256")["fits"]
    assert not plan(capsys, *flags, "--request_rate=2", "--max_num_seqs=1024")["fits"]
    assert main(["plan", *flags, "--request_rate=2"]) == 0
    assert re.search("vllm serve .* --max-num-seqs 64 ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--engine=vllm --platform=gpu-h100-4",
            "vllm serve Qwen/Qwen3-8B --data-parallel-size 2 --tensor-parallel-size 2 --max-num-seqs 64 "
            "--max-num-batched-tokens 8192 --kv-cache-dtype fp8 --max-model-len 768",
        ),
        (
            "--engine=sglang --platform=gpu-h100-4",
            "python -m sglang.launch_server --model-path Qwen/Qwen3-8B --dp-size 2 --tp-size 2 "
            "--max-running-requests 64 --chunked-prefill-size 8192 --kv-cache-dtype fp8_e4m3 --context-length 768",
        ),
        (
            "--engine=sglang --platform=tpu-v6e-4",
            "python -m sgl_jax.launch_server --model-path Qwen/Qwen3-8B --dp-size 2 --tp-size 4 "
            "--max-running-requests 128 --chunked-prefill-size 2048 --kv-cache-dtype fp8_e4m3 --context-length 768",
        ),
    ],
    ids=["vllm", "sglang", "sglang-jax"],
)
def test_another_engines_command_is_in_its_own_words(capsys, flags, expected):
    fixed = "--model=qwen3-8b --mesh=data=2,tensor=2 --max_num_seqs=64 --kv_dtype=fp8 --request_rate=1"
    assert main(["plan", *fixed.split(), *flags.split()]) == 0
    assert re.search("^run +(.*)", capsys.readouterr().out, re.MULTILINE)[1] == expected


def test_maxtext_is_told_the_mesh_and_the_settings_that_the_workload_sets(capsys):
    flags = "--model=qwen3-8b --platform=tpu-v6e-4 --mesh=data=2,fsdp=2 --engine=maxtext --workload=lora"
    assert main(["plan", *flags.split()]) == 0
    line = re.search("# MaxText with .*", capsys.readouterr().out)[0]
    assert {"mesh=data=2,fsdp=2", "data=FILE", "max_length=2048"} < set(line.split()) and "None" not in line


def test_a_blocks_plan_ends_with_lora_beside_it(capsys):
    assert main(["plan", "--platform=gpu-rtx4090", "--tune=blocks"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [(row[0], row[3], row[-1][0]) for row in rows] == [("blocks", "100%", "$"), ("LoRA", "100%", "$")]


def test_another_engine_is_offered_only_what_it_can_do(capsys):
    flags = "--model=qwen3-30b-a3b", "--platform=gpu-rtx4090", "--engine=vllm", "--workload=single-stream"
    answer = plan(capsys, *flags, "--device_memory=20GiB")
    assert "--resident_experts" not in answer["why_not"] and len(answer["fixes"]) > 1
    assert all(re.fullmatch("use --platform=.* without --device_memory", fix) for fix in answer["fixes"])
    trainer = plan(capsys, "--model=qwen3-30b-a3b", "--platform=tpu-v5e-1", "--engine=maxtext", "--workload=cpu-lora")
    assert trainer["fixes"] and "gpu" not in str(trainer["fixes"])


def test_packing_is_advised_for_fine_tuning_only_where_it_is_faster(capsys):
    def result(platform, *flags):
        recipe = f"--config={Path(__file__).parents[2]}/configs/recipes/qwen3-30b-a3b.yaml"
        return plan(capsys, recipe, f"--platform={platform}", *flags)["result"]

    plain, packed = result("tpu-v6e-1"), result("tpu-v6e-1", "--pack_experts=on")
    gain = plain["training"]["step_time_s"] / packed["training"]["step_time_s"]
    assert f"--pack_experts=on is predicted to be {gain:.2f} times" in plain["notes"][-1]
    assert "--pack_experts" not in str([packed["notes"], result("gpu-h200-1")["notes"]])
    assert [result(gpu)["resolved"]["pack_experts"] for gpu in ("gpu-rtx4090", "gpu-h200-1")] == [True, False]


def test_a_budget_that_makes_it_too_slow_is_named_first(capsys):
    flags = "--model=gpt-oss-120b", "--platform=gpu-rtx4090", "--host_memory=32GiB", "--workload=single-stream"
    assert plan(capsys, *flags)["fixes"][0] == "leave out --host_memory"


@pytest.mark.slow
def test_a_rate_below_the_capacity_is_carried_and_places_are_doubled_while_they_gain(capsys):
    flags = "--model=qwen3.5-35b-a3b", "--platform=gpu-rtx4090", "--device_memory=12GiB", "--weight_dtype=int4"
    answer = plan(capsys, *flags, "--request_rate=0.2")
    assert answer["result"]["capacity"]["within_target"]["request_throughput"] > 0.2 and not answer["fixes"]
    assert main(["plan", "--model=llama-3.1-8b", "--platform=gpu-h100-1,gpu-a100-1", "--request_rate=28"]) == 0
    assert re.search("gpu-h100-1  pagedmoe serve .* --max_num_seqs=256", capsys.readouterr().out)


def test_a_host_that_is_short_is_not_answered_with_another_card(tmp_path, capsys):
    def on_host(size, disk=""):
        (tmp_path / "mine.yaml").write_text(f"based_on: gpu-rtx3090\nhost_memory: {size}\ndisk_bandwidth: {disk}")
        return plan(capsys, "--model=qwen3-30b-a3b", "--workload=cpu-lora", f"--platform={tmp_path / 'mine.yaml'}")

    fixes = on_host("32GB")["fixes"]
    assert fixes[0].startswith("give the host") and not any("--platform" in fix for fix in fixes)
    assert "disk_bandwidth" in fixes[1] and not on_host(f"{float(fixes[0].split()[3][:-3]) - 0.02}GiB")["fits"]
    roomy, slow, fast = on_host(fixes[0].split()[3]), on_host("20GB", "1GB/s"), on_host("20GB", "4GB/s")
    assert [bool(one["result"]["resolved"]["disk_bytes"]) for one in (roomy, slow, fast)] == [False, True, True]
    seconds = [one["result"]["training"]["step_time_s"] for one in (roomy, fast, slow)]
    unlimited = on_host("20GB", "1000TB/s")["result"]["training"]["step_time_s"]
    assert max(seconds[0], unlimited) < seconds[1] < seconds[2]
    assert seconds[2] - unlimited == pytest.approx(4 * (seconds[1] - unlimited), rel=1e-3)


def test_a_lasting_rate_has_its_peaks(capsys):
    (point,) = plan(capsys, GRANITE, "--platform=gpu-h100-1", "--request_rate=20")["result"]["points"]
    assert point["max_concurrent_requests"] > 1 and point["max_output_tokens_per_s"] >= point["output_throughput"]


def test_experts_that_barely_fit_are_packed_to_make_room_for_kv(capsys):
    flags = "--model=qwen3-30b-a3b", "--platform=gpu-h100-1"
    tight, roomy = (plan(capsys, *flags, f"--device_memory={size}GiB")["result"]["resolved"] for size in (59, 78))
    assert (tight["pack_experts"], roomy["pack_experts"]) == (True, False)


def test_a_model_keeps_its_shape_with_a_drafting_layer(capsys):
    flags = "--model=qwen3.5-27b", "--platform=gpu-h100-1", "--workload=single-stream", "--speculative_tokens=1"
    assert plan(capsys, *flags)["result"]["resolved"]["model_shape"].startswith("64 layers")


def test_quantised_experts_are_offered_and_predicted(capsys):
    flags = "--model=qwen3-30b-a3b", "--platform=gpu-l40s-1", "--workload=single-stream", "--host_memory=20GB"
    flags += ("--device_memory=24GB",)
    answer = plan(capsys, *flags)
    assert "--expert_dtype=int8 does not fit either: it needs" in answer["why_not"]
    assert [fix for fix in answer["fixes"] if "expert_dtype" in fix] == [
        "use --expert_dtype=int4, which changes the answers a little"
    ]
    answer = plan(capsys, *flags, "--expert_dtype=int4")
    assert answer["memory"]["experts"] == 48 * 128 * 3 * 768 * 2048 * 4.5 / 8
    assert not answer["result"]["resolved"]["pack_experts"]


def test_results_calibrate(tmp_path, capsys):
    flags = GRANITE, "--platform=tpu-v5e-1", "--workload=cpu-lora"
    result = plan(capsys, *flags)["result"]
    slower = result["training"]["tokens_per_s"] / 2
    result |= {"kind": "measured", "training": result["training"] | {"tokens_per_s": slower}}
    (tmp_path / "one.json").write_text(json.dumps(result))
    answer = plan(capsys, *flags, f"--results={tmp_path}")
    assert answer["result"]["training"]["tokens_per_s"] == pytest.approx(slower, rel=0.05)
    assert [row["observed"] for row in answer["calibration"]["rows"]] == [slower]

    assert main(["plan", GRANITE, "--platform=gpu-h100-1", f"--results={tmp_path}"]) == 1
    assert "its device is not that of gpu-h100-1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "add --platform"),
        (["--platform=tpu-v6e8"], "did you mean tpu-v6e-8?"),
        (["--platform=tpu-v6e-8", "--mesh=tensor=16"], "cannot work"),
        (["--platform=cpu", "--price_per_hour=free"], "US dollars"),
        (["--platform=cpu", "--max_model_len=100"], "768 tokens, but --max_model_len allows 100"),
        (["--platform=cpu", "--resident_experts=2"], "not a fraction"),
        (["--platform=cpu", "--workload=lora", "--max_num_seqs=4"], "does not apply to fine-tuning"),
        (["--platform=cpu", "--trace=absent"], "Cannot read the routing trace"),
        (["--platform=cpu", "--trace=absent", "--model=gemma4-31b"], "has no experts"),
        (["--platform=all", "--workload=single-stream"], "add --request_rate"),
        (["--platform=all", "--request_rate=0"], "request_rate is 0.0"),
        (["--platform=all", "--request_rate=inf"], "finite"),
        (["--platform=all", "--price_per_hour=3"], "is for one platform"),
        (["--platform=cpu", "--workload=lora", "--ttft_ms=4"], "--ttft_ms does not apply to fine-tuning"),
        (["--platform=cpu", "--engine=tgi"], "use pagedmoe, vllm"),
        (["--platform=gpu-h100-1", "--engine=vllm", "--resident_experts=0.5"], "with no paging"),
        (["--platform=cpu", "--engine=vllm"], "No runs of vLLM on a CPU"),
        (["--platform=gpu-h100-1", "--engine=vllm", "--workload=lora"], "not predicted for fine-tuning"),
        (["--platform=tpu-v6e-8", "--provider=Lambda"], "it has Google Cloud on demand, Google Cloud spot"),
        (["--platform=cpu", "--results=absent"], "Cannot read absent"),
    ],
)
def test_a_mistake_is_one_line(flags, message, capsys):
    assert main(["plan", GRANITE, *flags]) == 1
    output = capsys.readouterr()
    assert message in output.err and output.err.count("\n") == 1 and not output.out


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path, [{"q": "a" * 8, "a": "b" * 10}] * 30)  # With BOS and EOS, three rows fill 60 of 64 tokens.
    values = {"model": str(write_tiny_model(tmp_path / "model", "granite")), "max_length": 64, "epochs": 2}
    (tmp_path / "recipe.yaml").write_text(json.dumps(values | {"raw": True, "prompt_column": "q"}))
    return tmp_path / "recipe.yaml"


def test_a_recipe_and_its_data_give_the_time_and_a_command_that_takes_those_steps(recipe, monkeypatch, capsys):
    reads, read = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path) or read(path))
    flags = f"--config={recipe}", f"--data={recipe.with_name('data.jsonl')}", "--completion_column=a"
    answer = plan(capsys, *flags, "--platform=gpu-h100-1")
    workload, training = answer["result"]["workload"], answer["result"]["training"]
    assert (workload["steps"], workload["mean_length"], reads.count(recipe)) == (10, 60, 1)
    assert training["hours"] == pytest.approx(10 * training["step_time_s"] / 3600)
    data = {"data": recipe.with_name("data.jsonl"), "completion_column": "a"}
    assert compare.plan(config=recipe, platform="gpu-h100-1", **data) == answer
    assert main(["plan", *flags, "--platform=gpu-h100-1"]) == 0
    assert re.search(
        r"30 examples in 10 sequences.*\ntakes +[\d.]+ seconds for 10 steps", capsys.readouterr().out, re.S
    )
    assert main([*shlex.split(answer["options"][0]["command"])[1:], "--dry_run"]) == 0
    assert "10 of 2 x 64 tokens, 2 epochs" in capsys.readouterr().out


def test_preference_tuning_costs_one_more_forward_pass():
    options = {"model": "granite-3.1-1b-a400m", "platform": "gpu-h100-1", "workload": "lora"}
    sft, dpo = (compare.plan(objective=name, **options)["result"]["training"]["hours"] for name in ("sft", "dpo"))
    assert 1.15 < dpo / sft < 1.45


def test_data_that_cannot_be_read_is_an_error_unless_only_the_recipe_names_it(recipe, caplog):
    with pytest.raises(UserError, match="no file absent"):
        compare.plan(config=recipe, platform="gpu-h100-1", data="absent.jsonl")
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | {"data": "absent.jsonl"}))
    assert compare.plan(config=recipe, platform="gpu-h100-1")["result"]["workload"]["steps"] == 1000
    assert "data was not read" in caplog.text
    with pytest.raises(TypeError, match="did you mean 'platform'"):
        compare.plan(platform="cpu", platfrom="cpu")
