# The shapes of ibm-granite/granite-3.1-1b-a400m-instruct, under the keys of its config.json.
model_type: granitemoe
vocab_size: 49155
hidden_size: 1024
num_hidden_layers: 24
num_attention_heads: 16
num_key_value_heads: 8
num_local_experts: 32
num_experts_per_tok: 8
intermediate_size: 512
max_position_embeddings: 131072
rope_theta: 1500000.0
tie_word_embeddings: true
attention_multiplier: 0.015625
embedding_multiplier: 12.0
residual_multiplier: 0.22
logits_scaling: 6.0
