# Two NVIDIA H100 SXM.
kind: gpu
generation: "9.0"
compiler_target: H100
devices: 2
device_memory: 80GB
