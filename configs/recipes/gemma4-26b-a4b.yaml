# Fits one 16 GB TPU v5e chip, with 43 GiB of experts on the host. Add --data and --output_dir.
# Every pass streams the experts, so on a larger device raise --micro_batch_size first.
model: google/gemma-4-26B-A4B-it
lora_rank: 8
lora_alpha: 16
learning_rate: 2e-4
epochs: 1
batch_size: 4
micro_batch_size: 1
max_length: 2048
