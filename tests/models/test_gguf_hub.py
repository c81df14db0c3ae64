"""GGUF models by their tags, and from the hub."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.cli.main import main
from pagedmoe.common.errors import UserError
from pagedmoe.models.hf.gguf_names import choose_model
from pagedmoe.models.readers.gguf import description
from pagedmoe.models.weights.source import open_model
from support.checkpoints import all_weights, refusal
from support.gguf_files import Type, contents, converted, parted_from_drafter, write
from support.hub import stand_in_hub

NAME = "owner/tiny-GGUF"
TAGS = ["Q4_K", "Q4_K_M", "Q4_K_S", "UD-Q4_K_XL", "Q4_0", "Q4_0_4_4", "IQ4_NL", "Q8_0", "UD-Q8_0", "F16", "BF16"]


@given(
    st.dictionaries(st.sampled_from([*TAGS, "MXFP4_MOE"]), st.tuples(st.integers(1, 3), st.booleans()), min_size=1),
    st.sampled_from(["Qwen3-30B-A3B-{}", "mixtral-8x7b-v0.1.{}", "gemma-4-26B_{}-it", "q4-tuned-f16-{}", "{}"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.randoms(use_true_random=False),
)
def test_a_tag_finds_all_the_shards_of_its_model_and_no_other(layouts, stem, case, random):
    models = {}
    for tag, (count, in_folder) in layouts.items():
        ends = [f"-{n + 1:05}-of-{count:05}" for n in range(count)] if count > 1 else [""]
        models[tag] = [f"{tag}/" * in_folder + f"{stem.format(tag)}{end}.gguf" for end in ends]
    names = ["README.md", "mmproj-F16.gguf", "imatrix.gguf", *(name for shards in models.values() for name in shards)]
    random.shuffle(names)
    for tag, shards in models.items():
        assert choose_model(NAME, names, case(tag)) == choose_model(NAME, names, shards[-1]) == shards
    with pytest.raises(UserError, match="no GGUF model Q5_K_M") as caught:
        choose_model(NAME, names, "Q5_K_M")
    assert sorted(str(caught.value).partition("one of ")[2].split(", ")) == sorted(models)


def test_an_ambiguous_tag_lists_the_files():
    with pytest.raises(UserError, match=r"several .* one of a-Q4_0.gguf, b-Q4_0.gguf$"):
        choose_model(NAME, ["a-Q4_0.gguf", "b-Q4_0.gguf", "a-Q8_0.gguf"], "q4_0")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    metadata, tensors = contents(converted(tmp_path, "mixtral"))
    folder = tmp_path / "repository"
    write(folder / "BF16/tiny-BF16.gguf", metadata, tensors, split_max_tensors=15)
    write(folder / "tiny-Q2_K.gguf", metadata, tensors | {"output.weight": (Type.Q2_K, np.zeros((1, 84), np.uint8))})
    (folder / "tiny-Q8_0.gguf").write_bytes((tmp_path / "mixtral-BF16.gguf").read_bytes()[:-100])
    (folder / "config.json").write_text('{"model_type": "mixtral"}')
    monkeypatch.setattr(description, "_FIRST_RANGE", 1000)
    monkeypatch.setattr(description, "cache_folder", lambda: tmp_path / "ours")
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.first = hub.publish(NAME, folder)
        yield hub


def downloads(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_model_is_known_from_its_headers_and_once_fetched_needs_no_network(ranges, hub, tmp_path):
    hub.ranges = ranges
    source, local = open_model(f"{NAME}:bf16"), tmp_path / "mixtral-BF16.gguf"
    assert (source.architecture, source.tokenizer.size) == (open_model(str(local)).architecture, 260)
    assert (source.location, source.commit, downloads(tmp_path)) == (f"{NAME}:bf16", hub.first, [])
    assert (hub.sent < local.stat().st_size / 4) == ranges
    source.open_checkpoint()
    assert downloads(tmp_path) == [f"tiny-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.requests, hub.reachable = [], False
    np.testing.assert_equal(all_weights(f"{NAME}:BF16"), all_weights(local))
    assert open_model(source.location, source.commit).commit == hub.first and not hub.requests


def test_a_drafting_layers_file_is_downloaded_only_to_draft(hub, tmp_path):
    whole, name = converted(tmp_path, "qwen3_5"), "owner/hybrid-GGUF"
    for file, parts in zip(("tiny-BF16.gguf", "MTP/mtp-tiny-BF16.gguf"), parted_from_drafter(whole), strict=True):
        write(tmp_path / "hybrid" / file, *parts)
    hub.publish(name, tmp_path / "hybrid")
    source = open_model(f"{name}:BF16")
    assert (source.with_drafter().architecture.drafter, downloads(tmp_path)) == (3, [])
    source.open_checkpoint()
    assert downloads(tmp_path) == ["tiny-BF16.gguf"]
    np.testing.assert_equal(all_weights(source.name, drafter=True), all_weights(whole, drafter=True))


def test_a_model_is_refused_before_its_download(hub, tmp_path, capsys):
    assert f"{NAME}/tiny-Q2_K.gguf is stored as Q2_K" in refusal(f"{NAME}:Q2_K")
    assert f"{NAME}/tiny-Q8_0.gguf is truncated" in refusal(f"{NAME}:Q8_0")
    for name in NAME, f"{NAME}:Q4_K_M":
        assert refusal(name).endswith(f"--model={NAME}:TAG, where TAG is one of BF16, Q2_K, Q8_0")
    assert "no folder or hub model owner/other" in refusal("owner/other:Q4_K_M")
    assert main(["generate", f"--model={NAME}:BF16", "--prompt=a", "--device_memory=1KiB"]) == 1
    assert "--device_memory" in capsys.readouterr().err and downloads(tmp_path) == []


def test_a_cached_model_stays_at_its_commit_until_another_is_asked_for(hub, tmp_path):
    open_model(f"{NAME}:BF16")
    converted(tmp_path / "newer", "granite")
    second = hub.publish(NAME, tmp_path / "newer")
    assert open_model(f"{NAME}:BF16").commit == hub.first
    newer = open_model(f"{NAME}:BF16", "main")
    assert (newer.commit, newer.family.name) == (second, "granite")
