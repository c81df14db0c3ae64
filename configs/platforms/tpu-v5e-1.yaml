# One TPU v5e chip.
kind: tpu
generation: TPU v5 lite
compiler_target: v5e:2x2
devices: 1
device_memory: 16GB
