"""`pagedmoe export`, against what PEFT saves and merges. `fixtures/make_adapters.py` loads its output with PEFT."""

import json
import shutil
import signal
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load, load_file

from pagedmoe.cli.main import main
from pagedmoe.models.lora.adapter import EXPERTS_GATE_UP, Adapter, Factors
from pagedmoe.models.lora.files import read_adapter
from pagedmoe.models.weights.source import open_model
from pagedmoe.train.exporting import merge as export_merge
from pagedmoe.train.exporting.writing import export_merged
from support import adapters, stepping, tiny
from support.bucket import mock_bucket
from support.data_files import write_jsonl
from support.hub import stand_in_hub

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"


def prepare(folder, name, dtype=np.float32, shards=3):
    """Three shards cut a layer, and Mixtral's experts, in two. Returns the model's tensors."""
    config, tensors = tiny.tiny_model(adapters.recorded(name)["model"])
    tensors = {key: values.astype(dtype) for key, values in tensors.items()}
    tiny.write_checkpoint(folder / "base", config, tensors, shards)
    config, factors = adapters.tiny_adapter(name)
    adapters.write_peft(folder / "adapter", config | {"base_model_name_or_path": str(folder / "base")}, factors)
    return tensors


def export(folder, *flags, output="out"):
    return main(["export", f"--checkpoint={folder / 'adapter'}", f"--output_dir={folder / output}", *flags])


def weights(folder):
    return {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}


@pytest.mark.parametrize("name", adapters.recorded_names())
def test_a_merge_changes_what_pefts_merge_does(tmp_path, name):
    before = prepare(tmp_path, name)
    assert export(tmp_path, "--merge") == 0
    changes = adapters.change_probes(before, weights(tmp_path / "out"))
    assert changes == pytest.approx(adapters.recorded(name)["merged"], abs=1e-5)


@pytest.mark.parametrize("name", adapters.recorded_names())
def test_an_export_is_what_peft_saves_and_loads(tmp_path, name):
    prepare(tmp_path, name)
    assert export(tmp_path) == 0
    config = json.loads((tmp_path / "out" / CONFIG).read_text())
    assert config == adapters.recorded(name)["exported_config"] | {"base_model_name_or_path": str(tmp_path / "base")}
    if not name.startswith("old_"):  # Those are converted to the current form.
        np.testing.assert_equal(weights(tmp_path / "out"), weights(tmp_path / "adapter"))
    source = open_model(str(tmp_path / "base"))
    first, second = (read_adapter(str(tmp_path / folder), source).factors for folder in ("adapter", "out"))
    assert first.keys() == second.keys()
    for key, (a, b, scale) in first.items():
        np.testing.assert_equal(second[key][:2], (a, b))
        assert second[key].scale == pytest.approx(scale, rel=1e-15)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["old_mixtral", "qwen3", "granite", "gemma4"])
def test_a_merged_model_gives_pefts_logits(tmp_path, name):
    prepare(tmp_path, name)
    assert export(tmp_path, "--merge") == 0
    logits = stepping.prefill_then_decode(stepping.load(tmp_path / "out"), tiny.PROMPT)
    np.testing.assert_allclose(logits[:, :: tiny.LOGIT_STRIDE], adapters.peft_logits(name), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_run_is_exported_from_its_latest_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = prepare(tmp_path, "mixtral")
    data = write_jsonl(tmp_path, [{"text": "abc"}])
    flags = [f"--data={data}", "--steps=2", "--checkpoint_every=1", "--max_length=16", "--lora_targets=experts"]
    assert main(["finetune", "--model=base", "--output_dir=run", "--dtype=float32", *flags]) == 0
    for checkpoint, output in ("run", "latest"), ("run/checkpoints/1", "first"), ("run/checkpoints/2", "second"):
        assert main(["export", f"--checkpoint={checkpoint}", f"--output_dir={output}"]) == 0
    first, second, latest = ((tmp_path / name / TENSORS).read_bytes() for name in ("first", "second", "latest"))
    assert first != second == latest
    assert main(["export", "--checkpoint=run", "--output_dir=merged", "--merge"]) == 0
    changed = adapters.change_probes(before, weights(tmp_path / "merged"))
    assert changed and all(".experts." in name for name in changed)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_merge_sums_in_float32_and_rounds_once(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(export_merge, "_PIECE_BYTES", 1000)
    before, key = prepare(tmp_path, "gemma4", dtype), "model.language_model.layers.1.experts.gate_up_proj"
    a, b = adapters.seeded_factor("a", (6, 4, 32)), adapters.seeded_factor("b", (6, 4, 24))
    adapter = Adapter({(1, EXPERTS_GATE_UP): Factors(a, b, 1.25)}, "adapter")
    export_merged(adapter, open_model(str(tmp_path / "base")), str(tmp_path / "out"))
    delta = 1.25 * np.einsum("eri,ero->eoi", a.astype(np.float64), b)  # These sums are exact in float32 too.
    expected = (before[key].astype(np.float64) + delta).astype(dtype)
    assert (expected != before[key] + delta.astype(dtype)).any()
    after = weights(tmp_path / "out")
    assert {name: values.tobytes() for name, values in after.items()} == {
        name: values.tobytes() for name, values in (before | {key: expected}).items()
    }


def test_a_merge_holds_only_a_piece_of_a_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(export_merge, "_PIECE_BYTES", 2**13)
    prepare(tmp_path, "kernel_sized", shards=1)
    source = open_model(str(tmp_path / "base"))
    updates = export_merge.plan_merge(
        read_adapter(str(tmp_path / "adapter"), source), source.open_checkpoint(), source.family
    )
    tracemalloc.start()
    size = sum(map(len, export_merge.merged_shard(tmp_path / "base/model.safetensors", updates)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == (tmp_path / "base/model.safetensors").stat().st_size > 8 * peak


def test_a_merged_folder_has_the_models_other_files_but_no_stale_weights(tmp_path):
    prepare(tmp_path, "granite")
    base = tmp_path / "base"
    for name in "LICENSE", "tokenizer.model", "chat_template.jinja":
        (base / name).write_text(name)
    wanted = {file.name: file.read_bytes() for file in base.iterdir()}
    for name in "pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", CONFIG:
        (base / name).write_text("stale")
    assert export(tmp_path, "--merge") == 0
    written = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert written.keys() == {*wanted, "README.md"}
    assert all(written[name] == wanted[name] for name in wanted if not name.endswith(".safetensors"))


def test_a_merge_into_a_hub_model_has_the_files_that_loading_does_not_download(tmp_path, monkeypatch):
    prepare(tmp_path, "granite")
    (tmp_path / "base/processor_config.json").write_text("{}")
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("owner/tiny", tmp_path / "base", "v1")
        assert export(tmp_path, "--merge", "--model=owner/tiny", "--revision=v1") == 0
    written, wanted = ({file.name for file in (tmp_path / name).iterdir()} for name in ("out", "base"))
    assert written == {*wanted, "README.md"}


def test_the_config_comes_last_and_an_interrupted_merge_leaves_nothing(tmp_path):
    prepare(tmp_path, "granite")
    source, output = open_model(str(tmp_path / "base")), tmp_path / "out"

    def interrupt(stage, done, total):
        assert not (output / "config.json").exists()
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_merged(read_adapter(str(tmp_path / "adapter"), source), source, str(output), interrupt)
    assert not output.exists()


def test_mistakes_get_one_line_and_change_nothing(tmp_path, capsys, monkeypatch):
    prepare(tmp_path, "granite", np.float16)
    config, tensors = adapters.tiny_adapter("granite")
    adapters.write_peft(tmp_path / "huge", config | {"lora_alpha": 1e9}, tensors)
    adapters.write_peft(tmp_path / "moved", config | {"base_model_name_or_path": str(tmp_path / "gone")}, tensors)
    tiny.write_tiny_model(tmp_path / "other", "qwen3")
    files = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    def refused(complaint, *flags, output="out"):
        assert export(tmp_path, *flags, output=output) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert complaint in line
        assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == files

    refused("choose another --output_dir", "--merge", output="base")
    refused("choose another --output_dir", output=f"adapter/{CONFIG}")
    refused("Cannot write", output=f"adapter/{CONFIG}/out")
    refused("add --checkpoint", "--checkpoint=")
    refused(f"use it with --model={tmp_path / 'base'}", f"--model={tmp_path / 'other'}")
    refused("add --model", f"--checkpoint={tmp_path / 'huge'}")
    refused("was trained on", f"--checkpoint={tmp_path / 'moved'}")
    refused("not finite in float16", f"--checkpoint={tmp_path / 'huge'}", f"--model={tmp_path / 'base'}", "--merge")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    refused("make room", "--merge")


def test_adapters_and_models_go_to_and_from_a_bucket(tmp_path, monkeypatch):
    before, bucket = prepare(tmp_path, "granite", shards=1), mock_bucket(monkeypatch)
    assert main(["export", f"--checkpoint={tmp_path / 'adapter'}", "--output_dir=gs://bucket/peft"]) == 0
    assert main(["export", "--checkpoint=gs://bucket/peft", "--output_dir=gs://bucket/peft"]) == 1
    assert main(["export", "--checkpoint=gs://bucket/peft", "--output_dir=gs://bucket/model", "--merge"]) == 0
    changes = adapters.change_probes(before, load(bucket.cat("gs://bucket/model/model.safetensors")))
    assert changes == pytest.approx(adapters.recorded("granite")["merged"], abs=1e-5)


def test_sigterm_removes_what_was_written_so_that_the_command_can_run_again(tmp_path, monkeypatch):
    prepare(tmp_path, adapters.recorded_names()[0])
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr("pagedmoe.train.exporting.writing.merged_shard", lambda *_: signal.raise_signal(signal.SIGTERM))
        export(tmp_path, "--merge")
    assert not (tmp_path / "out").exists() and export(tmp_path, "--merge") == 0
