# The shapes of Mixtral-8x7B, under the keys of a config.json.
model_type: mixtral
vocab_size: 32000
hidden_size: 4096
num_hidden_layers: 32
num_attention_heads: 32
num_key_value_heads: 8
num_local_experts: 8
num_experts_per_tok: 2
intermediate_size: 14336
max_position_embeddings: 32768
rope_theta: 1000000.0
