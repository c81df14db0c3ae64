# The shapes of Qwen3.5-35B-A3B and Qwen3.6-35B-A3B, under the keys of a config.json.
model_type: qwen3_5_moe_text
vocab_size: 248320
hidden_size: 2048
num_hidden_layers: 40
mtp_num_hidden_layers: 1
num_attention_heads: 16
num_key_value_heads: 2
linear_num_key_heads: 16
linear_num_value_heads: 32
linear_key_head_dim: 128
linear_value_head_dim: 128
linear_conv_kernel_dim: 4
num_experts: 256
moe_intermediate_size: 512
shared_expert_intermediate_size: 512
max_position_embeddings: 262144
rope_theta: 10000000.0
