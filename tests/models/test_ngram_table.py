"""The table of n-gram embeddings, as releases store it. `test_logits.py` compares its hashing with transformers."""

import os

import ml_dtypes
import numpy as np
import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.models.weights.source import open_model
from support.tiny import tiny_model, write_checkpoint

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
