# The shapes of Qwen3.5-27B, under the keys of a config.json.
model_type: qwen3_5_text
vocab_size: 248320
hidden_size: 5120
intermediate_size: 17408
num_hidden_layers: 64
mtp_num_hidden_layers: 1
num_attention_heads: 24
num_key_value_heads: 4
linear_num_key_heads: 16
linear_num_value_heads: 48
linear_key_head_dim: 128
linear_value_head_dim: 128
linear_conv_kernel_dim: 4
max_position_embeddings: 262144
rope_theta: 10000000.0
