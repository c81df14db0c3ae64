# The shapes of DeepSeek V3 and R1, under the keys of a config.json. They are released in FP8.
model_type: deepseek_v3
vocab_size: 129280
hidden_size: 7168
intermediate_size: 18432
num_hidden_layers: 61
num_nextn_predict_layers: 1
num_attention_heads: 128
q_lora_rank: 1536
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
n_routed_experts: 256
moe_intermediate_size: 2048
max_position_embeddings: 163840
rope_scaling: {type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1.0, mscale_all_dim: 1.0}
quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
