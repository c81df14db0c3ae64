# The shapes of Gemma 4 31B's text model, under the keys of a config.json. Every sixth layer is global.
model_type: gemma4_text
vocab_size: 262144
hidden_size: 5376
num_hidden_layers: 60
num_attention_heads: 32
num_key_value_heads: 16
head_dim: 256
sliding_window: 1024
num_global_key_value_heads: 4
global_head_dim: 512
attention_k_eq_v: true
intermediate_size: 21504
hidden_size_per_layer_input: 0
max_position_embeddings: 262144
final_logit_softcapping: 30.0
