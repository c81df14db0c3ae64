# The shapes of Qwen3-30B-A3B, under the keys of a config.json.
model_type: qwen3_moe
vocab_size: 151936
hidden_size: 2048
num_hidden_layers: 48
num_attention_heads: 32
num_key_value_heads: 4
head_dim: 128
num_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 768
norm_topk_prob: true
max_position_embeddings: 40960
rope_theta: 1000000.0
