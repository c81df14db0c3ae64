"""Reading a checkpoint's layer for multi-token prediction. `serve/test_drafting.py` runs it."""

import ml_dtypes
import numpy as np
import pytest

from pagedmoe.kernels.formats.coded.quantise import INT4, INT6, INT8
from pagedmoe.models.architecture import EXPERT_MATRICES
from pagedmoe.models.hf.gguf_names import drafting_files
from pagedmoe.models.readers.gguf.blocks import BLOCK_TYPES
from pagedmoe.models.weights.matrices import drafter_expert_encodings
from pagedmoe.models.weights.source import open_model
from support.checkpoints import all_weights, refusal
from support.drafters import with_drafter
from support.gguf_files import converted, parted_from_drafter, write
from support.tiny import resized_model, tiny_model, write_checkpoint, write_tiny_model

Q4_K, Q6_K, Q8_0 = (BLOCK_TYPES[name].encoding for name in ("Q4_K", "Q6_K", "Q8_0"))


@pytest.mark.parametrize("name", ["glm", "qwen3_5"])
def test_the_layer_is_left_unread_unless_it_is_asked_for(tmp_path, name):
    folder = write_checkpoint(tmp_path / "whole", *with_drafter(name))
    np.testing.assert_equal(all_weights(folder), all_weights(write_tiny_model(tmp_path / "plain", name)))
    source = open_model(str(folder))
    assert source.with_drafter().architecture.without_drafter() == source.architecture


def test_any_other_layer_after_the_last_is_surplus(tmp_path):
    config, tensors = with_drafter("glm")
    del tensors["model.layers.3.eh_proj.weight"]
    assert "no use for, such as model.layers.3." in refusal(write_checkpoint(tmp_path, config, tensors))


def test_a_layer_that_is_there_in_part_is_refused(tmp_path):
    config, tensors = with_drafter("qwen3_5")
    del tensors["mtp.fc.weight"]
    assert "lacks the tensor mtp.fc.weight" in refusal(write_checkpoint(tmp_path, config, tensors), drafter=True)


@pytest.mark.parametrize("name", ["glm", "qwen3_5", "qwen4"])
def test_the_converters_file_has_the_same_layer(tmp_path, name):
    models = converted(tmp_path, name), write_checkpoint(tmp_path / "original", *with_drafter(name))
    ours, original = (open_model(str(model)) for model in models)
    assert ours.architecture == original.architecture
    assert ours.with_drafter().architecture == original.with_drafter().architecture
    found, expected = ({k: x for k, x in all_weights(model, drafter=True).items() if k[0][0] == 3} for model in models)
    assert ((3, "drafter.embedding_norm.weight"), None) in found
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("name", "folders"), [("glm", ("", "")), ("qwen3_5", ("", "MTP")), ("qwen4", ("Tiny-UD-Q4_K_XL", "MTP"))]
)
def test_the_layer_is_found_in_a_file_of_its_own(tmp_path, name, folders):
    model, drafter = parted_from_drafter(whole := converted(tmp_path, name))
    path = write(tmp_path / "repository" / folders[0] / "Tiny-Q4_K_M.gguf", *model)
    assert not open_model(str(path)).with_drafter().architecture.drafter
    write(tmp_path / "repository" / folders[1] / "mtp-tiny-Q8_0.gguf", *drafter)
    np.testing.assert_equal(all_weights(path, drafter=True), all_weights(whole, drafter=True))
    np.testing.assert_equal(all_weights(path), all_weights(whole))


def test_a_file_that_does_not_fit_the_model_is_passed_over_by_name(tmp_path, caplog):
    model, (metadata, tensors) = parted_from_drafter(converted(tmp_path / "whole", "qwen3_5"))
    source = str(write(tmp_path / "tiny-F16.gguf", *model))
    write(tmp_path / "mtp-tiny-F16.gguf", metadata, tensors | {"blk.3.nextn.hnorm.weight": None})
    write(tmp_path / "mtp-tiny-Q4_0.gguf", metadata, {"token_embd.weight": tensors["token_embd.weight"]})
    write(tmp_path / "mtp-tiny-Q5_0-00001-of-00002.gguf", metadata, tensors)
    assert not open_model(source).with_drafter().architecture.drafter
    assert "Q5_0-00002-of-00002.gguf" in caplog.text
    assert "mtp-tiny-F16.gguf: " in caplog.text and "lacks the tensor blk.3.nextn.hnorm" in caplog.text
    assert "mtp-tiny-Q4_0.gguf: it has none for a model of 3 layers" in caplog.text
    write(tmp_path / "mtp-tiny-Q8_0.gguf", metadata, tensors)
    assert open_model(source).with_drafter().architecture.drafter == 3


def test_only_files_named_after_the_model_are_tried():
    names = "mtp-Qwen3.6-27B-BF16", "MTP/mtp-qwen3.6-27b-shared-Q8_0", "mtp-Qwen3.6-27B-Q4_K_M", "mtp-Qwen3.5-27B-Q4_0"
    sizes = {f"{name}.gguf": size for name, size in zip(names, (3, 2, 4, 1), strict=True)} | {"mtp-notes.md": 1}
    found = drafting_files("Q4_K_M/Qwen3.6-27B-Q4_K_M-00001-of-00002.gguf", sizes)
    assert found == [f"{names[place]}.gguf" for place in (2, 1, 0)]


@pytest.mark.parametrize(
    ("others", "stored", "expected"),
    [
        ([Q4_K] * 3, [None] * 3, [INT4] * 3),
        ([Q4_K, Q4_K, Q6_K], [Q8_0] * 3, [INT4] * 3),
        ([Q4_K, Q4_K, Q6_K], [Q4_K] * 3, [Q4_K] * 3),
        ([Q6_K] * 3, [None] * 3, [INT6] * 3),
        ([Q8_0] * 3, [None] * 3, [INT8] * 3),
        ([None] * 3, [Q8_0] * 3, [None] * 3),
    ],
)
def test_its_experts_make_no_slot_larger(others, stored, expected):
    architecture = open_model("qwen3.5-35b-a3b").with_drafter().architecture
    encodings = {
        (layer, path): encoding
        for layer in architecture.expert_layers
        for path, encoding in zip(EXPERT_MATRICES, stored if layer == architecture.drafter else others, strict=True)
    }
    assert list(drafter_expert_encodings(architecture, encodings).values()) == expected


def write_fp8_but_for_the_layer(folder):
    plain = resized_model("qwen3_5", {"mlp.experts.": (32, 32)})
    config, tensors = with_drafter("qwen3_5", plain)
    for name in [name for name in plain[1] if "mlp.experts." in name]:
        tensors |= {name: tensors[name].astype(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": np.ones((1, 1), "f4")}
    kept = [name.removesuffix(".weight") for name, x in tensors.items() if x.dtype == np.float32 and x.ndim == 2]
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32], "modules_to_not_convert": kept}
    text = config["text_config"] | {"moe_intermediate_size": 32}
    return write_checkpoint(folder, config | {"text_config": text, "quantization_config": scheme}, tensors)


def test_the_config_of_a_quantised_release_foretells_the_layers_encodings(tmp_path):
    source = open_model(str(write_fp8_but_for_the_layer(tmp_path))).with_drafter()
    assert source.open_checkpoint().architecture == source.architecture
    assert {path for (layer, path) in source.architecture.encoding_of if layer == 3} == set(EXPERT_MATRICES)


def test_a_config_without_the_key_has_no_such_layer(tmp_path):
    source = open_model(str(write_checkpoint(tmp_path, tiny_model("glm")[0], with_drafter("glm")[1])))
    assert source.with_drafter() is source
