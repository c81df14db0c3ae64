# Fits a 24 GB device, with 84 GiB of experts on the host. Add --data and --output_dir.
model: mistralai/Mixtral-8x7B-Instruct-v0.1
lora_targets: [attention, experts, router]
lora_rank: 16
lora_alpha: 32
router_loss: 0.02
learning_rate: 1e-4
epochs: 1
batch_size: 8
micro_batch_size: 1
max_length: 2048
