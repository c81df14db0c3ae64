"""The table of n-gram embeddings, as releases store it. `test_logits.py` compares its hashing with transformers."""

import os

import gguf
import ml_dtypes
import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.models.weights.source import open_model
from support.gguf_files import Type, contents, converted, write
from support.tiny import resized_model, seeded_tensor, tiny_model, write_checkpoint

TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"
SHARDS = [f"{TABLE}.shard_{number}.weight" for number in range(2)]
NGRAMS = np.random.default_rng(0).integers(272, size=(200, 2), dtype=np.int32)


def table_of(folder, changes, shards=1):
    config, tensors = tiny_model("qwen4_moe")
    tensors = {name: values for name, values in (tensors | changes).items() if values is not None}
    checkpoint = open_model(str(write_checkpoint(folder, config, tensors, shards))).open_checkpoint()
    return checkpoint.ngram_table(checkpoint.architecture.layers[0].ngrams)


def test_one_tensor_and_shards_in_fp8_give_the_same_rows(tmp_path):
    _, tensors = tiny_model("qwen4_moe")
    codes = {name: tensors[name].astype(ml_dtypes.float8_e4m3fn) for name in SHARDS}
    whole = dict.fromkeys(SHARDS) | {f"{TABLE}.weight": np.vstack(list(codes.values())).astype(np.float32) * 3}
    scaled = codes | {f"{TABLE}.weight_scale": np.array([3], ml_dtypes.bfloat16)}
    found = table_of(tmp_path / "fp8", scaled, shards=40)(NGRAMS)
    np.testing.assert_array_equal(found, table_of(tmp_path / "whole", whole)(NGRAMS))
    assert len(np.unique(found, axis=0)) > 150


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({SHARDS[1]: None}, "reach outside"),
        (dict.fromkeys(SHARDS), "lacks the tensor"),
        ({name: np.zeros((64, 5), np.uint8) for name in SHARDS}, "rows of 10 values"),
        ({name: np.zeros((64, 10), ml_dtypes.float8_e4m3fn) for name in SHARDS}, "weight_scale"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        table_of(tmp_path, changes)


@pytest.mark.parametrize("kind", ["BF16", "Q5_0"])
def test_a_ggufs_table_gives_the_rows_of_its_plain_twin(tmp_path, kind):
    """The converter's file is changed to have rows of one block."""
    (metadata, tensors), config = contents(converted(tmp_path, "qwen4")), tiny_model("qwen4")[0]
    stored = gguf.quantize(seeded_tensor("table", (256, 32)), Type[kind])
    tensors["per_layer_token_embd.weight"] = Type[kind], stored
    twin = resized_model("qwen4", {"ple.key_proj": (96, 128), "ple.value_proj": (32, 128)})[1]
    for name in ("key", "value"):
        tensors[f"blk.1.ple_{name}.weight"] = Type.F32, next(x for key, x in twin.items() if f"ple.{name}_proj" in key)
    shards = np.split(gguf.dequantize(stored, Type[kind]), 2)
    twin |= dict(zip(sorted(name for name in twin if ".shard_" in name), shards, strict=True))
    config["text_config"]["ple_embed_dim"] = 128
    models = write(tmp_path / "wide.gguf", metadata, tensors), write_checkpoint(tmp_path / "twin", config, twin)
    checkpoints, ngrams = [open_model(str(x)).open_checkpoint() for x in models], np.hstack([NGRAMS, NGRAMS[::-1, :1]])
    np.testing.assert_array_equal(*(x.ngram_table(x.architecture.layers[1].ngrams)(ngrams) for x in checkpoints))


def test_a_file_that_shrinks_under_a_run_is_named(tmp_path):
    table = table_of(tmp_path, {})
    os.truncate(tmp_path / "model.safetensors", 4096)
    with pytest.raises(UserError, match=r"model\.safetensors changed"):
        table(NGRAMS)


def test_a_file_that_is_rewritten_with_its_old_size_and_time_is_named(tmp_path):
    table, path = table_of(tmp_path, {}), tmp_path / "model.safetensors"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=r"model\.safetensors changed"):
        table(NGRAMS)
