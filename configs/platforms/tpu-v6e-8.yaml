# A TPU v6e-8 (Trillium): eight chips.
kind: tpu
generation: TPU v6 lite
compiler_target: v6e:2x4
devices: 8
device_memory: 32GB
