"""Tiny Hugging Face checkpoints, written from a seed. The fixture scripts use this too, so it imports no JAX.

`fixtures/models.json` holds each model's config and the tensor names and shapes that transformers saves.
"""

import json
import re
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPECIAL_TOKENS = ["<bos>", "<eos>", "<turn>", "<end>"]  # Ids 256 to 259; the models' vocabulary is wider.
VOCABULARY = 272
PROMPT = np.random.RandomState(0).randint(VOCABULARY, size=40).tolist()
LOGIT_STRIDE = 4  # The fixtures keep every fourth logit of every position.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def seeded_tensor(name, shape):
    """Multiples of 1/128 below 2, which bfloat16 and float16 hold exactly. No norm or scale is left at one."""
    normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) < 2:
        values = 0.2 * normal + (0 if name.endswith("bias") else 0.5 if "q_norm" in name else 1)
    else:
        values = normal / np.sqrt(shape[-1])
    return np.asarray(np.clip(np.round(values * 128), -255, 255) / 128, np.float32)


def seeded_tensors(config, shapes):
    """Qwen's hybrids store their norms' scales less one, but for the recurrences', whose states must last a while.

    Integers, which hash n-grams, have their values in the place of a shape.
    """
    tensors = {key: np.array(x["values"]) if "values" in x else seeded_tensor(key, x) for key, x in shapes.items()}
    for key in tensors if re.match("qwen3_5|qwen4", config["model_type"]) else ():
        tensors[key] -= 3 if key.endswith("A_log") else bool(re.search(r"(?<!attn\.)norm(_\w+)?\.weight", key))
    return tensors


def tiny_model(name):
    """The config and tensors of a model in the fixtures."""
    entry = json.loads((FIXTURES / "models.json").read_text())[name]
    return entry["config"], seeded_tensors(entry["config"], entry["tensors"])


def write_checkpoint(folder, config, tensors, shards=1):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = ["model.safetensors"] if shards == 1 else [f"model-{i}-of-{shards}.safetensors" for i in range(shards)]
    homes = {name: files[index * shards // len(tensors)] for index, name in enumerate(tensors)}
    for file in files:
        held = {name: tensors[name].copy() for name in tensors if homes[name] == file}
        save_file(held, folder / file, metadata={"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    write_tokenizer(folder)
    return folder


def write_tiny_model(folder, name):
    return write_checkpoint(folder, *tiny_model(name))


def resized_model(name, sizes, **changes):
    """`tiny_model`, with `changes` to its config. `sizes` gives the new shape for a part of a tensor's name."""
    config, tensors = tiny_model(name)
    for part, shape in sizes.items():
        tensors |= {key: seeded_tensor(key, shape) for key in tensors if part in key}
    return config | changes, tensors


def write_tokenizer(folder, template=CHAT_TEMPLATE, adds_bos=True, template_file=False):
    """A byte-level tokenizer in which a byte's id is its value."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    with_bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<bos>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<bos>": {"id": "<bos>", "ids": [256], "tokens": ["<bos>"]}},
    }
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 256 + n, "content": token, **flags} for n, token in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": byte_level,
        "post_processor": with_bos if adds_bos else byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    if template_file:
        (folder / "chat_template.jinja").write_text(template)
    elif template:
        settings["chat_template"] = template
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, 259]}))
