"""Models from the hub: whole, and at the revision that was asked for."""

import shutil

import pytest

from pagedmoe.common.errors import UserError
from pagedmoe.models.weights.source import open_model
from support.hub import stand_in_hub
from support.tiny import tiny_model, write_checkpoint, write_tokenizer

NAME, SHARD = "owner/tiny", "model-1-of-2.safetensors"


@pytest.fixture
def model(tmp_path):
    folder = write_checkpoint(tmp_path / "model", *tiny_model("mixtral"), shards=2)
    write_tokenizer(folder, template=None)
    write_tokenizer(folder, template="{{ messages[0].content }}!", template_file=True)
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(NAME, model, "v1")
        yield hub


def downloaded(revision=None):
    source = open_model(NAME, revision)
    source.open_checkpoint()
    return source


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "generation_config.json", "model.safetensors.index.json", SHARD]
)
def test_an_interrupted_download_is_completed_and_then_needs_no_network(name, hub, model):
    hub.withheld = {name}
    with pytest.raises(UserError, match="could not be downloaded"):
        downloaded()
    hub.withheld, hub.reachable = set(), False
    with pytest.raises(UserError, match="not cached whole"):
        downloaded()
    hub.reachable = True
    assert content(downloaded().folder) == content(model)
    hub.requests.clear()
    downloaded(downloaded().commit)
    assert hub.requests == []


def test_what_another_tool_cached_is_completed_from_its_own_commit(hub, model, tmp_path):
    """It has the weights and the tokenizer but not the template, and there is no list of the commit's files."""
    folder, whole = downloaded().folder, content(model)
    (folder / "chat_template.jinja").unlink()
    shutil.rmtree(folder.parents[1] / "trees")
    (model / "chat_template.jinja").write_text("newer")
    hub.publish(NAME, model)
    hub.reachable = False
    assert downloaded().folder == folder
    hub.reachable = True
    assert content(downloaded().folder) == whole


def test_a_cached_shard_that_is_cut_short_is_downloaded_again(hub, model):
    shard = downloaded().folder / SHARD
    shard.write_bytes(shard.read_bytes()[:100])
    assert content(downloaded().folder) == content(model)


def test_a_revision_pins_a_model(hub, model):
    first = downloaded()
    config, tensors = tiny_model("mixtral")
    newer = hub.publish(NAME, write_checkpoint(model, config | {"num_experts_per_tok": 1}, tensors, shards=2))
    assert downloaded().commit == first.commit != newer
    assert (downloaded("main").commit, downloaded().architecture.moe.top_k) == (newer, 1)
    assert downloaded("v1").architecture == downloaded(first.commit).architecture == first.architecture
    hub.reachable = False
    assert downloaded("v1").commit == first.commit


def test_a_wrong_revision_is_named(hub, model):
    with pytest.raises(UserError, match="has no revision v2"):
        open_model(NAME, "v2")
    with pytest.raises(UserError, match="--revision=v1 is for a hub model"):
        open_model(str(model), "v1")
