# Fits one 16 GB GPU, with 17 GiB of 4-bit experts on the host. Add --data and --output_dir.
model: Qwen/Qwen3.5-35B-A3B
weight_dtype: int4
lora_rank: 32
expert_rank: 2  # There are 10,240 experts. At rank 8, their factors and Adam's moments would take 5 GiB.
lora_alpha: 16
learning_rate: 2e-4
epochs: 1
batch_size: 8
micro_batch_size: 1
max_length: 2048
