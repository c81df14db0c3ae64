# Written by benchmarks/fit_engines.py.
gpu:
  runs: 269 published runs of 4 models on b200, h100, h200
  generations: ['10.0', '9.0']
  ranges:
    tpot: [0.8, 1.41]
    throughput: [0.65, 1.22]
    ttft: [0.67, 2.18]
  efficiency: {products: 0.801, experts: 0.27, attention: 0.521, bandwidth: 0.809, elementwise: 0.44, host_link: 0.85,
    interconnect: 0.742, launch_seconds: 3.53e-06, step_seconds: 0.001, unpacking: 1.83, training: 1.0, kv_reading: 1.11,
    score_flops: 249.0, collective_seconds: 3.52e-06, hop_seconds: 2.48e-07, request_seconds: 0.0175, tokenising_seconds: 2.7e-06,
    sequence_seconds: 1.44e-05, eager_seconds: 4.26e-05}
tpu:
  runs: 60 published runs of 2 models on v6e
  generations: [TPU v6 lite]
  ranges:
    tpot: [0.88, 1.3]
    throughput: [0.81, 1.12]
    ttft: [0.86, 1.21]
  efficiency: {products: 0.612, experts: 0.465, attention: 0.472, bandwidth: 0.607, elementwise: 0.608, host_link: 0.85,
    interconnect: 0.523, launch_seconds: 4.8e-06, step_seconds: 0.001, unpacking: 2.0, training: 1.0, kv_reading: 0.333,
    score_flops: 261.0, collective_seconds: 3.96e-06, hop_seconds: 3.48e-07, request_seconds: 0.00981, tokenising_seconds: 2.0e-06,
    sequence_seconds: 1.25e-05, eager_seconds: 4.0e-05}
