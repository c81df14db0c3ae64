"""The Qwen4 architecture, text only: Qwen3.5 with gated residual streams, indexed attention and n-gram embeddings."""

import dataclasses
from typing import Any

from ...common.errors import UserError
from ..architecture import Architecture, NgramSpec, Streams
from ..hf.config import Config
from ..network.attention import AttentionSpec
from ..network.indexed import IndexedSpec
from ..network.ngrams import RecallSpec
from ..network.routers import SoftmaxRouter
from . import common, qwen3_5
from .gguf import NGRAM_TABLE, GgufForm, Header

_DEFAULTS = {"num_experts_per_tok": 10, "hc_count": 4, "hc_lowrank": 320}
_DEFAULTS |= {"ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8}
_MOE_INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}


def _read(given: Config) -> Architecture:
    defaults = _DEFAULTS | (_MOE_INDEXER if "moe" in given.require("model_type", str) else {})
    config = common.text_part(given, tied_head=False).with_defaults(**defaults)
    if kinds := config.get("layer_types", list, None):
        kinds = [common.FULL if kind in ("indexed_attention", "qwen_sparse_attention") else kind for kind in kinds]
        config = Config({**config.values, "layer_types": kinds}, config.origin)
    if (gate := config.get("output_gate_type", str, "silu")) not in ("sigmoid", "silu"):
        raise UserError(f"output_gate_type in {config.origin} is {gate!r}, but must be sigmoid or silu")
    router = SoftmaxRouter(config.get("norm_topk_prob", bool, True))
    hybrid = qwen3_5.read_hybrid(config, router, rotated=1.0, sigmoid_gate=gate == "sigmoid")
    streams, numbers = (
        Streams(config.count("hc_count"), config.count("hc_lowrank")),
        config.get("ple_layer_ids", list, []),
    )
    if any(number not in range(1, len(hybrid.layers) + 1) for number in numbers):
        raise UserError(f"ple_layer_ids in {config.origin} must be from 1 to {len(hybrid.layers)}")
    layers = tuple(
        dataclasses.replace(
            layer,
            mixer=_indexed(config, layer.mixer) if isinstance(layer.mixer, AttentionSpec) else layer.mixer,
            ngrams=_ngrams(config, index, streams.number * hybrid.hidden) if index + 1 in numbers else None,
        )
        for index, layer in enumerate(hybrid.layers)
    )
    return dataclasses.replace(hybrid, layers=layers, streams=streams)


def _indexed(config: Config, attention: AttentionSpec) -> IndexedSpec:
    heads, size, budget, group = map(config.count, _MOE_INDEXER)
    if config.count("indexer_kv_heads", 1) != 1 or budget % group or size < 2 * len(attention.rope.frequencies):
        raise UserError(
            f"The indexer in {config.origin} needs one key head that RoPE fits, and a budget that its "
            "indexer_compress_ratio divides"
        )
    return IndexedSpec(attention, heads, size, group, budget // group)


def _ngrams(config: Config, layer: int, residual: int) -> NgramSpec:
    length, taps = config.count("ngram_size"), config.count("ple_conv_kernel_size")
    heads, width = (
        (length - 1) * config.count("heads_per_ngram"),
        config.count("ple_embed_dim", config.count("hidden_size")),
    )
    if not heads or width % heads or taps < 2:
        raise UserError(f"{config.origin} has {heads} n-gram heads for {width} values, and a convolution of {taps}")
    ends = config.values.get("eos_token_id")
    end = ends[0] if ends and isinstance(ends, list) else config.require("eos_token_id", int)
    tokens = RecallSpec(layer, tuple(range(1, length)), 1)
    values = RecallSpec(layer, tuple(range((taps - 1) * length, 0, -length)), residual)
    return NgramSpec(length, heads, width, taps, end, tokens, values)


def _gate_names(ours: str, theirs: str) -> common.Names:
    parts = {"scale": "hc_norm.weight", "inject": "block_inject_weight"}
    parts |= {name: f"input_mix_weight_{name}" for name in ("down", "up")}
    return {f"{ours}.{part}": (f"{theirs}.{name}",) for part, name in parts.items()}


def _from_gguf(header: Header) -> dict[str, Any]:
    """The file does not record the output gate, which llama.cpp takes to be a sigmoid."""
    config, metadata = qwen3_5.from_gguf(header), header.metadata
    ratios, layers = metadata.require("attention.compress_ratios", list), metadata.get("ple.layers", list, [])
    ratios = {ratio for ratio, kind in zip(ratios, config["layer_types"], strict=False) if kind == common.FULL}
    if len(ratios) != 1 or 0 in ratios:
        raise UserError(
            f"attention.compress_ratios in {metadata.origin} must have one ratio above 0 for all its indexers, not "
            f"{sorted(ratios)}; use another release"
        )
    if len(layers) > 1:
        raise UserError(f"{metadata.origin} has {len(layers)} layers of n-grams, but a GGUF has only one table")
    config |= header.renamed(
        hc_count="hyper_connection.count",
        hc_lowrank="hyper_connection.low_rank",
        indexer_n_heads="attention.indexer.head_count",
        indexer_head_dim="attention.indexer.key_length",
        indexer_budget="attention.indexer.top_k",
        ngram_size="ple.ngram_size",
        heads_per_ngram="ple.heads_per_ngram",
        ple_conv_kernel_size="ple.conv_kernel",
    )
    if layers and NGRAM_TABLE in header.shapes:
        heads = (metadata.count("ple.ngram_size") - 1) * metadata.count("ple.heads_per_ngram")
        config["ple_embed_dim"] = heads * header.shapes[NGRAM_TABLE][-1]
    return config | {
        "indexer_compress_ratio": ratios.pop(),
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [layer + 1 for layer in layers],
        "eos_token_id": metadata.get("ple.eos_token_id", int, None),
    }


def _gguf_gate_names(ours: str, theirs: str) -> common.Names:
    parts = {"scale": "norm.weight", "down": "down", "up": "up", "inject": "inject"}
    return {f"{ours}.{part}": (f"{theirs}_{name}",) for part, name in parts.items()}


_GGUF_NAMES = {
    **qwen3_5.HYBRID_GGUF_NAMES,
    **_gguf_gate_names("attention_gate", "hc_attn"),
    **_gguf_gate_names("mlp_gate", "hc_ffn"),
    **_gguf_gate_names("drafter.gate", "nextn.hc_head"),
    **dict.fromkeys(["drafter.embedding_projection", "drafter.hidden_projection"], ("nextn.eh_proj",)),
    "drafter.hidden_scale": ("nextn.hnorm.weight",),
    "attention.index_proj": ("indexer.q_proj",),
    **{f"attention.index_{x}_norm": (f"indexer.{x}_norm",) for x in "qk"},
    **{f"ngrams.{x}_proj": (f"ple_{x}",) for x in ("key", "value")},
    **{f"ngrams.{x}_scale": (f"ple_norm_{x}.weight",) for x in ("key", "query")},
    "ngrams.convolution": ("ple_conv1d.weight",),
    "ngrams.convolution_scale": ("ple_norm_conv.weight",),
}

FAMILY = dataclasses.replace(
    qwen3_5.FAMILY,
    name="qwen4",
    model_types=("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"),
    read=_read,
    names={
        **qwen3_5.FAMILY.names,
        **_gate_names("attention_gate", "attn_hyper_connection"),
        **_gate_names("mlp_gate", "mlp_hyper_connection"),
        "attention.index_proj": ("self_attn.indexer.index_qk_proj",),
        **{f"attention.index_{x}_norm": (f"self_attn.indexer.{x}_layernorm",) for x in "qk"},
        "ngrams": ("ple",),
        "ngrams.convolution": ("ple.conv1d.weight",),
        "ngrams.convolution_scale": ("ple.norm_conv.weight",),
        **{f"ngrams.{x}_scale": (f"ple.norm_{x}.weight",) for x in ("key", "query")},
    },
    own_names={
        **qwen3_5.FAMILY.own_names,
        **_gate_names("norm", "hyper_connection_mixer"),
        **_gate_names("drafter.gate", "mtp.hyper_connection_mixer"),
        **{f"drafter.{x}_projection": (f"mtp.fc_{x}",) for x in ("embedding", "hidden")},
        "drafter.hidden_scale": ("mtp.pre_fc_norm_hidden.weight",),
    },
    gguf=GgufForm("qwen4exp", _from_gguf, _GGUF_NAMES),
)
