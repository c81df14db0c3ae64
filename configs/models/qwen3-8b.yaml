# The shapes of Qwen3-8B, under the keys of a config.json.
model_type: qwen3
vocab_size: 151936
hidden_size: 4096
intermediate_size: 12288
num_hidden_layers: 36
num_attention_heads: 32
num_key_value_heads: 8
head_dim: 128
max_position_embeddings: 40960
rope_theta: 1000000.0
