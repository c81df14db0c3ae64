# A TPU v5p-8: four chips of two cores each.
kind: tpu
generation: TPU v5
compiler_target: v5p:2x2x1
devices: 4
device_memory: 95GB
