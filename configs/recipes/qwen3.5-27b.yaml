# Fits one 80 GB GPU. The model is dense, so nothing is paged. Add --data and --output_dir.
model: Qwen/Qwen3.5-27B
lora_rank: 16
lora_alpha: 16
learning_rate: 2e-4
epochs: 1
batch_size: 8
micro_batch_size: 1
max_length: 2048
