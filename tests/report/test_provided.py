from pagedmoe.compare.report import trust
from pagedmoe.compare.report.config import read_comparison
from pagedmoe.compare.report.document import Callout, Table
from pagedmoe.compare.report.evidence import Evidence
from pagedmoe.compare.workloads import Load
from pagedmoe.configs import config_names


def test_every_provided_comparison_reads_from_anywhere_and_predicts_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = config_names("comparisons")
    assert len(names) >= 5
    for name in names:
        comparison = read_comparison(f"configs/comparisons/{name}.yaml")
        assert comparison == read_comparison(name) and comparison.model in config_names("models")


def test_the_gemma_studys_costs_follow_from_its_hours_and_prices_and_come_with_its_mismatches():
    comparison = read_comparison("gemma4-31b")
    blocks = trust.study(Evidence(comparison, None, (), {}, (), ())).blocks
    figures, totals = (block.rows for block in blocks if isinstance(block, Table))
    assert [str(row["Cost"]) for row in figures[:2]] == ["$56.11", "$119.23"]
    quoted = [(row["Serving for"], row["Cheaper"], str(row["Cheaper by"]), row["Cheaper by"].mark) for row in totals]
    assert quoted[:2] == [
        ("1 hour", "TPU", "1.82\N{MULTIPLICATION SIGN}", "published"),
        ("24 hours", "TPU", "1.14\N{MULTIPLICATION SIGN}", "published"),
    ]
    (callout,) = (block for block in blocks if isinstance(block, Callout))
    assert {"the loss mask", "gradient clipping", "KV type: fp8 on TPU, bfloat16 on GPU"} <= set(callout.lines)
    assert not any(row.calibrate for row in comparison.study.rows if row.result.workload.name == "study-15360-512")


def test_a_title_says_what_the_flags_replace():
    own = read_comparison("gpt-oss-120b").title
    assert read_comparison("gpt-oss-120b", "gpt-oss-120b", Load(request_rate=30), "vllm", "spot").title == own
    changed = read_comparison("gpt-oss-120b", "qwen3-8b", Load(request_rate=20), "sglang")
    assert changed.title == f"{own} (but with --model=qwen3-8b, --engine=sglang, --request_rate=20)"
