# Written by benchmarks/fit_engines.py.
tpu:
  runs: 29 published runs of 12 models on v5p, v6e, v7x
  generations: [TPU v5, TPU v6 lite, TPU7x]
  ranges:
    throughput: [0.89, 2.06]
  efficiency: {products: 0.532, experts: 0.34, attention: 0.459, bandwidth: 0.85, elementwise: 0.686, host_link: 0.85,
    interconnect: 0.7, launch_seconds: 1.5e-06, step_seconds: 0.001, unpacking: 2.0, training: 1.0, kv_reading: 1.0,
    score_flops: 0.0, collective_seconds: 3.0e-06, hop_seconds: 1.0e-06, request_seconds: 0.0, tokenising_seconds: 0.0,
    sequence_seconds: 0.0, eager_seconds: 0.0}
