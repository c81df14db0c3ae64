# The shapes of GLM-4.5-Air, under the keys of a config.json.
model_type: glm4_moe
vocab_size: 151552
hidden_size: 4096
intermediate_size: 10944
num_hidden_layers: 46
first_k_dense_replace: 1
num_attention_heads: 96
num_key_value_heads: 8
head_dim: 128
attention_bias: true
n_routed_experts: 128
n_shared_experts: 1
num_experts_per_tok: 8
moe_intermediate_size: 1408
max_position_embeddings: 131072
rope_theta: 1000000.0
partial_rotary_factor: 0.5
