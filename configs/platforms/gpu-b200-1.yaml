description: One NVIDIA B200 SXM
kind: gpu
generation: "10.0"
compiler_target: NVIDIA B200
devices: 1
device_memory: 192GB
bfloat16_tflops: 2250
float32_tflops: 74
memory_bandwidth: 7672GB/s
compute_units: 148
host_memory: 256GB
host_link: 63GB/s
interconnect: 900GB/s
sources:
  device_memory, bfloat16_tflops: Bekman, Machine Learning Engineering (github.com/stas00/ml-engineering)
  memory_bandwidth, compute_units: XLA's description of the B200
  float32_tflops: From the cores and the clock in XLA's description
  host_memory: Assumed; set it to your machine's
  host_link: PCIe 5 x16. Bekman, Machine Learning Engineering (github.com/stas00/ml-engineering)
  interconnect: Assumed to be twice an H100's
