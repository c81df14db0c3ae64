"""GGUF files for tests: those that llama.cpp's converter made of the tiny models, and one of every quantised type."""

import zlib

import gguf
import numpy as np

from support.tiny import FIXTURES, seeded_tensor, tiny_model

Type = gguf.GGMLQuantizationType
# Where each type's block has its float16 factors, and a size for them that gives weights of about 1 / 16.
HALVES = {
    "Q8_0": ([0], 1e-3),
    "Q4_0": ([0], 1e-2),
    "Q4_1": ([0, 2], 1e-2),
    "Q5_0": ([0], 5e-3),
    "Q5_1": ([0, 2], 4e-3),
    "Q4_K": ([0, 2], 2e-4),
    "Q5_K": ([0, 2], 1e-4),
    "Q6_K": ([208], 4e-5),
    "MXFP4": ([], 0),
}


def converted(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    with np.load(FIXTURES / "gguf_models.npz") as files:
        files[name].tofile(path := folder / f"{name}-BF16.gguf")
    return path


def contents(path):
    """The metadata, and each tensor's type and data."""
    reader = gguf.GGUFReader(path)
    metadata = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return metadata, {tensor.name: (tensor.tensor_type, np.array(tensor.data)) for tensor in reader.tensors}


def write(path, metadata, tensors, **options):
    """A value or tensor that is None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            wide = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), wide)
    for name, (kind, data) in ((name, tensor) for name, tensor in tensors.items() if tensor):
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def parted_from_drafter(path):
    """What `write` takes for the converter's two files of a model with three layers: `--no-mtp` and `--mtp`."""
    metadata, tensors = contents(path)
    name = metadata["general.architecture"]
    alone = metadata | {f"{name}.block_count": 3, f"{name}.nextn_predict_layers": None}
    drafter = {key: x for key, x in tensors.items() if key.startswith(("blk.3.", "token_embd.", "output"))}
    return (alone, {key: x for key, x in tensors.items() if not key.startswith("blk.3.")}), (metadata, drafter)


def random_blocks(kind, shape, seed):
    """Any bytes are a block, but for its factors."""
    rng, (weights, size), (places, scale) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]], HALVES[kind]
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // weights, size), dtype=np.uint8)
    for place in places:
        blocks[..., place : place + 2] = np.float16(rng.uniform(-scale, scale, (*blocks.shape[:-1], 1))).view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(119, 123, blocks.shape[:-1])
    return blocks.reshape(*shape[:-1], -1)


def mixed_model(scratch, width=64, head=16):
    """A Mixtral whose layers differ in type: its metadata and tensors, and the config and tensors of its plain twin."""
    metadata, _ = contents(converted(scratch, "mixtral"))
    hidden, experts = 256, 4
    metadata |= {"llama.embedding_length": hidden, "llama.feed_forward_length": width, "llama.block_count": 2}
    metadata |= {f"llama.{key}": head for key in ("rope.dimension_count", "attention.key_length")}
    config = tiny_model("mixtral")[0] | {"hidden_size": hidden, "intermediate_size": width, "head_dim": head}
    config |= {"num_hidden_layers": 2, "sliding_window": None}
    tensors, twin = {}, {}

    def add(name, kind, *shape):
        if kind in HALVES:
            data = random_blocks(kind, shape, zlib.crc32(name.encode()))
        else:
            data = gguf.quantize(seeded_tensor(name, shape), Type[kind])
        tensors[f"{name}.weight"] = Type[kind], data
        return gguf.dequantize(data, Type[kind]).reshape(shape)

    twin["model.embed_tokens"] = add("token_embd", "Q4_K", config["vocab_size"], hidden)
    twin["lm_head"] = add("output", "Q6_K", config["vocab_size"], hidden)
    twin["model.norm"] = add("output_norm", "F32", hidden)
    for layer, kinds in enumerate(
        ["Q4_K Q5_K Q6_K Q5_0 F32 Q4_K Q4_K Q4_1", "Q8_0 F16 Q4_0 Q5_1 Q8_0 MXFP4 BF16 Q8_0"]
    ):
        (q, k, v, o, router, gate, up, down), block, own = kinds.split(), f"blk.{layer}.", {}
        for name, kind, heads in ("q", q, 4), ("k", k, 2):
            pairs = add(f"{block}attn_{name}", kind, heads * head, hidden).reshape(heads, -1, 2, hidden)
            own[f"self_attn.{name}_proj"] = pairs.swapaxes(1, 2).reshape(-1, hidden)
        own["self_attn.v_proj"] = add(f"{block}attn_v", v, 2 * head, hidden)
        own["self_attn.o_proj"] = add(f"{block}attn_output", o, hidden, 4 * head)
        own["input_layernorm"] = add(f"{block}attn_norm", "F32", hidden)
        own["post_attention_layernorm"] = add(f"{block}ffn_norm", "F32", hidden)
        own["block_sparse_moe.gate"] = add(f"{block}ffn_gate_inp", router, experts, hidden)
        for name, theirs, kind in ("gate", "w1", gate), ("up", "w3", up), ("down", "w2", down):
            stack = add(f"{block}ffn_{name}_exps", kind, experts, *(width, hidden)[:: -1 if name == "down" else 1])
            own |= {f"block_sparse_moe.experts.{expert}.{theirs}": each for expert, each in enumerate(stack)}
        twin |= {f"model.layers.{layer}.{name}": values for name, values in own.items()}
    return (metadata, tensors), (config, {f"{name}.weight": values for name, values in twin.items()})
