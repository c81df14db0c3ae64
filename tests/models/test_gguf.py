"""GGUF files give the models that they were made from."""

import json
import shutil

import gguf
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.cli.main import main
from pagedmoe.models.readers.gguf import description
from pagedmoe.models.readers.gguf.blocks import BLOCK_TYPES
from pagedmoe.models.weights.identity import Identity
from pagedmoe.models.weights.source import open_model
from support.adapters import write_tiny_adapter
from support.checkpoints import all_weights, refusal
from support.gguf_files import HALVES, Type, contents, converted, mixed_model, random_blocks, write
from support.stepping import Stepper, load
from support.tiny import PROMPT, tiny_model, write_checkpoint, write_tiny_model


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return contents(converted(tmp_path_factory.mktemp("mixtral"), "mixtral"))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The file and its twin."""
    ours, twin = mixed_model(tmp_path_factory.mktemp("scratch"))
    folder = tmp_path_factory.mktemp("mixed")
    return write(folder / "mixed.gguf", *ours), write_checkpoint(folder / "twin", *twin)


@given(st.sampled_from(list(HALVES)), st.integers(1, 5), st.integers(1, 3), st.integers(0, 2**32))
def test_blocks_have_exactly_the_librarys_values(kind, rows, blocks, seed):
    data = random_blocks(kind, (rows, blocks * BLOCK_TYPES[kind].weights), seed)
    np.testing.assert_array_equal(BLOCK_TYPES[kind].decode(data).values(), gguf.dequantize(data, Type[kind]))


@pytest.mark.parametrize(
    "name",
    [
        "granite",
        "mixtral",
        "mixtral_fused",
        "qwen3",
        "gemma4",
        "gemma4_dense",
        "glm",
        "qwen3_dense",
        "gpt_oss",
        "deepseek",
        "qwen3_5",
        "qwen3_5_dense",
        "qwen4",
    ],
)
def test_the_converters_file_is_the_model_that_it_was_made_from(name, tmp_path):
    config, tensors = tiny_model(name.removesuffix("_fused"))
    config |= {"sliding_window": None} if name.startswith(("mixtral", "qwen3")) else {}  # The converter leaves it out.
    config.pop("swiglu_limit", None)  # Nor does it record this.
    if "gemma" in name:  # It also drops the embedding's rows that no token has.
        config.get("text_config", config)["vocab_size"] = 260
        tensors |= {key: values[:260] for key, values in tensors.items() if "embed_tokens" in key}
    file, folder = converted(tmp_path, name), write_checkpoint(tmp_path / "original", config, tensors)
    ours, original = open_model(str(file)), open_model(str(folder))
    assert ours.architecture == original.architecture
    read, expected = all_weights(file), all_weights(folder)
    for key in [key for key in expected if key[0][1].endswith("log_rate")]:  # The file has its exponential.
        np.testing.assert_allclose(read.pop(key), expected.pop(key), rtol=0, atol=2**-23)
    np.testing.assert_equal(read, expected)
    chat = [{"role": "user", "content": "Grüße, 12 <end>"}]
    assert ours.tokenizer.encode_chat(chat) == original.tokenizer.encode_chat(chat)
    # The converter reads those with Qwen's tokenizer class, which adds a token of its own.
    assert (ours.tokenizer.encode("a"), ours.tokenizer.size) == ([256, 97], 260 + (name in ("qwen3_5", "qwen4")))


def test_llama_3s_scaling_is_read_from_its_factors(tmp_path):
    models = converted(tmp_path, "llama"), write_tiny_model(tmp_path / "original", "llama")
    np.testing.assert_equal(*map(all_weights, models))
    np.testing.assert_allclose(*(open_model(str(x)).architecture.mixers[0].rope.frequencies for x in models), rtol=1e-6)


def test_mixed_types_have_the_librarys_values(mixed):
    assert {encoding.name for _, encoding in open_model(str(mixed[0])).architecture.encodings} == BLOCK_TYPES.keys()
    np.testing.assert_equal(*map(all_weights, mixed))


def test_mixed_types_give_their_twins_logits_at_every_residency(mixed):
    resident, paged, twin = load(mixed[0]), load(mixed[0], resident_experts=0.25), load(mixed[1])
    assert (paged.plan.slots, paged.plan.demand.count) == (2, 8)
    resident, paged, twin = (Stepper(model).feed(PROMPT[:16]) for model in (resident, paged, twin))
    np.testing.assert_array_equal(paged, resident)
    np.testing.assert_allclose(resident, twin, rtol=0, atol=2e-5)


def test_plain_experts_are_quantised_as_the_originals_are(tmp_path):
    models = converted(tmp_path, "granite"), write_tiny_model(tmp_path / "original", "granite")
    ours, original = (load(model, expert_dtype="int4").experts for model in models)
    np.testing.assert_equal(*([*map(np.asarray, jax.tree.leaves(store))] for store in (ours, original)))


def test_experts_may_each_have_their_own_tensors(mixtral, tmp_path):
    metadata, tensors = mixtral
    apart = dict(tensors)
    for name, (kind, stack) in tensors.items():
        if "_exps" in name:
            apart |= {name: None} | {name.replace("_exps", f".{n}"): (kind, each) for n, each in enumerate(stack)}
    files = write(tmp_path / "a.gguf", metadata, apart), write(tmp_path / "b.gguf", *mixtral)
    np.testing.assert_equal(*map(all_weights, files))


def test_any_shard_or_their_folder_is_the_whole_model(mixed, tmp_path, monkeypatch):
    write(tmp_path / "a [b]/Q4_K_M/m-Q4_K_M.gguf", *contents(mixed[0]), split_max_tensors=9, small_first_shard=True)
    first, *_, last = shards = sorted(tmp_path.rglob("*.gguf"))
    (tmp_path / "a [b]/mmproj-F16.gguf").touch()
    (tmp_path / "a [b]/config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    whole = Identity.of(open_model(str(mixed[0])))
    for name in str(last), "a [b]", "a [b]/Q4_K_M", "a [b]:q4_k_m":
        assert (open_model(name).location, Identity.of(open_model(name))) == (str(first), whole)
    assert "is shard 4 of 4" in refusal(shutil.copy(last, tmp_path / "renamed.gguf"))
    shards[1].unlink()
    assert shards[1].name in refusal(first)


def test_a_changed_scale_is_another_model(mixed, tmp_path):
    metadata, tensors = contents(mixed[0])
    tensors["blk.1.ffn_down_exps.weight"][1][-1, -1, 0] ^= 1
    other = open_model(str(write(tmp_path / "other.gguf", metadata, tensors)))
    assert Identity.of(open_model(str(mixed[0]))).difference(other) == "other weights"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"general.architecture": "clip"}, "architecture 'clip'"),
        ({"llama.expert_count": None}, "lacks the tensor blk.0.ffn_"),
        ({"llama.block_count": "2"}, "num_hidden_layers"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.rope.dimension_count": 2}, "partial_rotary_factor"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor"),
        ({"prism.hadamard.version": 1}, "prism.hadamard"),
        ({"llama.feed_forward_length": 8}, "but the config implies"),
        ({"blk.1.attn_k.weight": None}, "lacks the tensor blk.1.attn_k.weight"),
        ({"rope_freqs.weight": (Type.F32, np.ones(4, np.float32))}, "no use for, such as rope_freqs"),
        ({"output.weight": (Type.Q3_K, np.zeros((1, 110), np.uint8))}, "stored as Q3_K"),
        ({"output_norm.weight": (Type.Q8_0, np.zeros(34, np.uint8))}, "not rows of Q8_0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_named(change, words, mixtral, tmp_path):
    (metadata, tensors), of_tensor = mixtral, next(iter(change)).endswith(".weight")
    file = write(tmp_path / "m.gguf", *((metadata, tensors | change) if of_tensor else (metadata | change, tensors)))
    assert words in (message := refusal(file)) and str(file) in message


@pytest.mark.parametrize("kept", [0, 3, 20, 1000, 20_000, -40])
def test_a_truncated_file_is_named(kept, tmp_path):
    open_model(str(file := converted(tmp_path, "mixtral")))
    file.write_bytes(file.read_bytes()[:kept])
    assert f"{file} is " in refusal(file) and "download it again" in refusal(file)


def test_other_files_are_named(mixtral, tmp_path):
    (pointer := tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "not a GGUF file" in refusal(pointer)
    assert "big-endian" in refusal(write(tmp_path / "big.gguf", mixtral[0], {}, endianess=gguf.GGUFEndian.BIG))
    assert "No such file" in refusal(tmp_path / "absent.gguf")
    assert open_model(str(converted(tmp_path, "mixtral").rename(tmp_path / "sha256-0a1b"))).family.name == "mixtral"


def test_the_cache_may_be_damaged_or_unwritable(tmp_path, monkeypatch):
    monkeypatch.setattr(description, "cache_folder", lambda: tmp_path / "cache")
    first = open_model(file := str(converted(tmp_path, "granite")))
    for name in "index", "tokenizer.json":
        (first.folder / name).write_text("{")
        assert open_model(file).tokenizer.size == 260
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert (open_model(file).architecture, open_model(file).tokenizer.size) == (first.architecture, 260)


def test_an_adapter_is_exported_for_a_gguf_and_merged_only_into_safetensors(mixed, tmp_path, capsys):
    file, adapter = converted(tmp_path, "granite"), write_tiny_adapter(tmp_path / "adapter", "granite")
    assert main(["export", f"--checkpoint={adapter}", f"--model={file}", f"--output_dir={tmp_path / 'peft'}"]) == 0
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["base_model_name_or_path"] == str(file)
    merge = "export", f"--checkpoint={tmp_path / 'peft'}", f"--output_dir={tmp_path / 'merged'}", "--merge"
    assert main(list(merge)) == 1
    assert "it is a GGUF file" in (error := capsys.readouterr().err) and "--model the model's bfloat16 release" in error
    assert main([*merge, f"--model={mixed[0]}"]) == 1
    assert "it is quantised (MXFP4, Q4_0" in capsys.readouterr().err
    assert main([*merge, f"--model={write_tiny_model(tmp_path / 'original', 'granite')}"]) == 0
