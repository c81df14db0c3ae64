"""A model is known by what it computes."""

import pytest

from pagedmoe.models.hf.tensor_files import TensorFiles
from pagedmoe.models.weights import identity
from pagedmoe.models.weights.identity import Identity
from pagedmoe.models.weights.source import open_model
from support.tiny import tiny_model, write_checkpoint, write_tiny_model

EXPERT = "model.layers.0.block_sparse_moe.experts.{}.w1.weight"


def weights(folder):
    return Identity.of(open_model(str(folder))).weights


@pytest.mark.parametrize(
    ("name", "stored"),
    [("mixtral", "998cc71aba23cca72dee35c9d5d7dae1"), ("gemma4", "3ed2b6da12eb259c04889a6070f10100")],
)
def test_the_checksums_that_runs_hold_stay_valid(name, stored, tmp_path):
    assert weights(write_tiny_model(tmp_path, name)) == stored


def test_names_and_shards_do_not_count_but_the_order_of_experts_does(tmp_path):
    config, tensors = tiny_model("mixtral")
    first = weights(write_checkpoint(tmp_path / "a", config, tensors))
    renamed = {name.removeprefix("model."): values for name, values in reversed(tensors.items())}
    assert weights(write_checkpoint(tmp_path / "b", config, renamed, shards=4)) == first
    swapped = {EXPERT.format(n): tensors[EXPERT.format(1 - n)] for n in range(2)}
    assert weights(write_checkpoint(tmp_path / "a", config, tensors | swapped)) != first


def test_files_are_read_once_unless_what_is_remembered_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "cache_folder", lambda: tmp_path / "cache")
    first = weights(folder := write_tiny_model(tmp_path / "model", "mixtral"))
    (remembered,) = (tmp_path / "cache/checksums").iterdir()
    remembered.write_bytes(remembered.read_bytes()[:-1])
    assert weights(folder) == first
    monkeypatch.setattr(TensorFiles, "read", lambda *_: pytest.fail("the weights were read again"))
    assert weights(folder) == first
