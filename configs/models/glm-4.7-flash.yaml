# The shapes of GLM-4.7-Flash, under the keys of a config.json.
model_type: glm4_moe_lite
vocab_size: 154880
hidden_size: 2048
intermediate_size: 10240
num_hidden_layers: 47
num_nextn_predict_layers: 1
num_attention_heads: 20
q_lora_rank: 768
kv_lora_rank: 512
qk_nope_head_dim: 192
qk_rope_head_dim: 64
v_head_dim: 256
n_routed_experts: 64
moe_intermediate_size: 1536
max_position_embeddings: 202752
rope_theta: 1000000.0
