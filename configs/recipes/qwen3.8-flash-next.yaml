# Fits one 24 GB GPU. The 4-bit experts take 65 GiB of the host, or else stay on disk. Add --data and --output_dir.
model: Qwen/Qwen3.8-Flash-Next
weight_dtype: int4
lora_targets: [attention, mlp]  # There are 24,576 experts. Even at rank 2, their factors and moments would take 5 GiB.
lora_rank: 32
lora_alpha: 16
learning_rate: 2e-4
epochs: 1
batch_size: 8
micro_batch_size: 1
max_length: 2048
