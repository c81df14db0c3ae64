# Fits one 24 GB GPU, with 54 GiB of experts on the host. Add --data and --output_dir.
model: Qwen/Qwen3-30B-A3B
lora_rank: 32
expert_rank: 4  # There are 6,144 experts. At rank 64, their factors and Adam's moments would take 28 GiB.
lora_alpha: 16
learning_rate: 2e-4
epochs: 1
batch_size: 8
micro_batch_size: 2
max_length: 2048
