"""Whole models whose matrices are coded."""

import json

import numpy as np
import pytest

from pagedmoe.cli.main import main
from pagedmoe.kernels.formats.coded.quantise import INT4, INT6, INT8, quantise
from pagedmoe.models.lora.adapter import Adapter, Factors, layer_targets
from pagedmoe.models.lora.files import read_adapter
from pagedmoe.models.weights.source import open_model
from pagedmoe.models.weights.weight_formats import WeightFormats
from pagedmoe.serve import LLM, SamplingParams
from pagedmoe.train.exporting.writing import export_peft
from support.gguf_files import mixed_model, write
from support.stepping import Stepper, load
from support.tiny import PROMPT, resized_model, tiny_model, write_checkpoint, write_tiny_model
from support.tiny_training import seeded_factors
from support.training import Training, assert_gradients_close


def logits(model):
    stepper = Stepper(model)
    return np.concatenate([stepper.feed(PROMPT[:16]), stepper.feed(PROMPT[16:17], bucket=16)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "kernel_sized")


def write_dequantised(folder, config, tensors, layers=INT4, tables=INT6, kept=(".gate.weight",)):
    for name, values in tensors.items():
        if values.ndim == 2 and not any(part in name for part in kept):
            tensors = tensors | {name: quantise(values, layers if ".layers." in name else tables).values()}
    return write_checkpoint(folder, config, tensors)


@pytest.fixture(scope="module")
def dequantised(tmp_path_factory):
    return write_dequantised(tmp_path_factory.mktemp("plain"), *tiny_model("kernel_sized"))


@pytest.mark.slow
def test_logits_are_those_of_the_dequantised_weights_at_every_residency(folder, dequantised):
    resident, paged = load(folder, weight_dtype="int4"), load(folder, weight_dtype="int4", resident_experts=0.25)
    assert (paged.plan.slots, paged.plan.demand.count) == (2, 8)
    np.testing.assert_array_equal(logits(paged), logits(resident))
    np.testing.assert_allclose(logits(resident), logits(load(dequantised)), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_lora_gets_the_gradients_of_the_dequantised_weights(folder, dequantised):
    paged = Training(load(folder, weight_dtype="int4", resident_experts=0.5)).gradients()
    assert_gradients_close(paged, Training(load(dequantised)).gradients())


@pytest.mark.slow
def test_the_experts_may_have_their_own_format(folder, tmp_path):
    write_dequantised(tmp_path, *tiny_model("kernel_sized"), INT8, INT8, kept=["block_sparse_moe"])
    both = load(folder, weight_dtype="int8", expert_dtype="int4")
    np.testing.assert_allclose(logits(both), logits(load(tmp_path, expert_dtype="int4")), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_a_dense_gemma_with_a_tied_head(tmp_path):
    sizes = {"gate_proj": (64, 32), "up_proj": (64, 32), "down_proj": (32, 64)}
    model = resized_model("gemma4_dense", sizes, intermediate_size=64)
    coded = load(write_checkpoint(tmp_path / "model", *model), weight_dtype="int4")
    plain = load(write_dequantised(tmp_path / "plain", *model))
    np.testing.assert_allclose(logits(coded), logits(plain), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_random_weights_take_a_quantised_models_formats(tmp_path):
    file = write(tmp_path / "mixed.gguf", *mixed_model(tmp_path)[0])
    real, random = (Stepper(load(file, random_weights=flag)).feed(PROMPT[:16]) for flag in (False, True))
    assert 0.2 < random.std() < 5 and abs(np.corrcoef(real.ravel(), random.ravel())[0, 1]) < 0.2


@pytest.mark.slow
def test_an_adapter_is_served_streamed_as_cached_and_as_on_the_dequantised_weights(
    folder, dequantised, tmp_path, caplog
):
    source = open_model(str(folder))
    factors = {
        (layer, name): Factors(*seeded_factors(layer, name, *target.shapes(2)), 1.0)
        for layer in range(2)
        for name, target in layer_targets(source.architecture, layer).items()
    }
    export_peft(Adapter(factors, "seeds", formats=WeightFormats(weight_dtype="int4")), source, str(tmp_path))

    def answers(model, **options):
        sizes = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 16}
        llm = LLM(model, dtype="float32", adapters={"own": tmp_path}, **sizes, **options)
        llm._engine.executor.bucket = lambda tokens: 16  # One program is enough.
        found = llm.generate([PROMPT[:7]] * 2, SamplingParams(max_tokens=4, temperature=0), adapter=["own", None])
        return np.array([[token[:2] for token in one.tokens] for one in found])

    paged = {"weight_dtype": "int4", "resident_experts": 0.25}
    streamed = answers(folder, paging_mode="stream", **paged)
    np.testing.assert_array_equal(streamed, answers(folder, paging_mode="cache", **paged))
    assert (streamed[0] != streamed[1]).any() and "was trained on" not in caplog.text
    np.testing.assert_allclose(streamed, answers(dequantised), rtol=0, atol=2e-5)
    assert "on int4 weights, but these are unquantised; for the model that it learnt on, use --weight_dt" in caplog.text


@pytest.mark.slow
def test_a_run_on_the_native_kernels_learns_resumes_and_exports_with_its_format(folder, tmp_path, capsys):
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "1 + 1", "completion": "It is 2."}))
    run, flags = tmp_path / "run", "--max_length=48 --steps=6 --learning_rate=0.02 --batch_size=1"
    finetune = ["finetune", f"--model={folder}", f"--data={tmp_path / 'data.jsonl'}", f"--output_dir={run}"]
    finetune += flags.split()
    assert main([*finetune, "--weight_dtype=int4", "--stop_after=3"]) == 0
    start = capsys.readouterr().err
    assert "with native" in start and "formats   int4+int6 weights\nexperts   int4" in start
    assert main(finetune) == 1
    assert "a run with --weight_dtype=int4, but this command has no --weight_dtype" in capsys.readouterr().err
    assert main([*finetune, "--weight_dtype=int4"]) == 0
    assert f"--adapter={run} --weight_dtype=int4 to generate" in capsys.readouterr().out
    losses = [json.loads(line)["loss"] for line in (run / "log.jsonl").read_text().splitlines()]
    assert len(losses) == 6 and losses[-1] < 0.5 * losses[0]

    export = "export", f"--checkpoint={run}"
    assert main([*export, f"--output_dir={tmp_path / 'peft'}"]) == 0
    assert read_adapter(str(tmp_path / "peft"), open_model(str(folder))).formats == WeightFormats(weight_dtype="int4")
    assert main([*export, f"--output_dir={tmp_path / 'merged'}", "--merge"]) == 0
    assert "trained on int4 weights, but is merged into unquantised ones" in capsys.readouterr().err
