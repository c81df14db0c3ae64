# Small enough for a CPU with 8 GB. Add --data and --output_dir.
model: ibm-granite/granite-3.1-1b-a400m-instruct
lora_rank: 8
lora_alpha: 16
learning_rate: 2e-4
epochs: 3
batch_size: 4
micro_batch_size: 2
max_length: 512
