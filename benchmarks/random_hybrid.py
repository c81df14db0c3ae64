"""Writes Qwen3.5-35B-A3B, cut to its first layers and with random weights in Q4_0, as a GGUF file.

python benchmarks/random_hybrid.py FILE LAYERS
python benchmarks/cpu_inference.py "" 5 --llama=LLAMA_BUILD/bin --gguf=FILE
"""

import math
import sys

import gguf
import numpy as np

from pagedmoe.configs import read_config

Type = gguf.GGMLQuantizationType
CONFIG = read_config("models", "qwen3.5-35b-a3b")
HIDDEN, VOCABULARY, EXPERTS, WIDTH = (
    CONFIG[key] for key in ("hidden_size", "vocab_size", "num_experts", "moe_intermediate_size")
)
METADATA = {
    "context_length": 262144,
    "embedding_length": HIDDEN,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    **dict.fromkeys(["expert_feed_forward_length", "expert_shared_feed_forward_length"], WIDTH),
    **{"attention.head_count": 16, "attention.head_count_kv": 2, "rope.dimension_count": 64},
    **{"attention.key_length": 256, "attention.value_length": 256, "full_attention_interval": 4},
    **{"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16},
    **{"ssm.time_step_rank": 32, "ssm.inner_size": 4096},
}
# Matrices are quantised, and the other tensors are normal values about a mean.
ATTENTION = {"attn_q": (8192, HIDDEN), "attn_k": (512, HIDDEN), "attn_v": (512, HIDDEN), "attn_output": (HIDDEN, 4096)}
RECURRENCE = {"attn_qkv": (8192, HIDDEN), "attn_gate": (4096, HIDDEN), "ssm_out": (HIDDEN, 4096)}
RECURRENCE |= {"ssm_alpha": (32, HIDDEN), "ssm_beta": (32, HIDDEN)}
MLP = {"ffn_gate": (WIDTH, HIDDEN), "ffn_up": (WIDTH, HIDDEN), "ffn_down": (HIDDEN, WIDTH)}
SHARED = {f"{name}_shexp": shape for name, shape in MLP.items()}
ROUTED = {f"{name}_exps": (EXPERTS, *shape) for name, shape in MLP.items()}
IN_ALL = {"attn_norm.weight": ((HIDDEN,), 1), "post_attention_norm.weight": ((HIDDEN,), 1)}
IN_ALL |= {"ffn_gate_inp.weight": ((EXPERTS, HIDDEN), 0), "ffn_gate_inp_shexp.weight": ((HIDDEN,), 0)}
IN_ATTENTION = {f"attn_{name}_norm.weight": ((256,), 1) for name in "qk"}
IN_RECURRENCE = {"ssm_a": ((32,), -0.3), "ssm_dt.bias": ((32,), 0), "ssm_norm.weight": ((128,), 1)}
IN_RECURRENCE |= {"ssm_conv1d.weight": ((8192, 4), 0.3)}


def add_tokenizer(writer: gguf.GGUFWriter) -> None:
    """Bytes, and then tokens that no text becomes."""
    tokens = [*gguf.vocab.bytes_to_unicode().values(), "ab", *(f"t{n}" for n in range(VOCABULARY - 257))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCABULARY)
    writer.add_token_merges(["a b"])


def main(path: str, layers: int) -> None:
    writer, rng = gguf.GGUFWriter(path, "qwen35moe", use_temp_file=True), np.random.default_rng(0)
    for key, value in (METADATA | {"block_count": layers}).items():
        writer.add_uint32(f"qwen35moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    add_tokenizer(writer)
    stock = gguf.quantize(rng.normal(0, 0.02, (2**16, 32)).astype(np.float32), Type.Q4_0)

    def add(
        prefix: str, matrices: dict[str, tuple[int, ...]], others: dict[str, tuple[tuple[int, ...], float]]
    ) -> None:
        for name, shape in matrices.items():
            blocks = stock[rng.integers(len(stock), size=math.prod(shape) // 32)]
            writer.add_tensor(f"{prefix}{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=Type.Q4_0)
        for name, (shape, mean) in others.items():
            writer.add_tensor(prefix + name, rng.normal(mean, 0.02, shape).astype(np.float32))

    add("", dict.fromkeys(["token_embd", "output"], (VOCABULARY, HIDDEN)), {"output_norm.weight": ((HIDDEN,), 1)})
    for layer in range(layers):
        matrices, others = (RECURRENCE, IN_RECURRENCE) if (layer + 1) % 4 else (ATTENTION, IN_ATTENTION)
        add(f"blk.{layer}.", matrices | SHARED | ROUTED, others | IN_ALL)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
