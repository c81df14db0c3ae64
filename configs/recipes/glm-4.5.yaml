# Fits one 80 GB GPU, with 626 GiB of experts on the host. Add --data and --output_dir.
model: zai-org/GLM-4.5
lora_rank: 32
expert_rank: 2
lora_alpha: 16
learning_rate: 1e-4
epochs: 1
batch_size: 8
micro_batch_size: 1
max_length: 2048
