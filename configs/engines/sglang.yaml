# Written by benchmarks/fit_engines.py.
gpu:
  runs: 303 published runs of 5 models on b200, h100, h200
  generations: ['10.0', '9.0']
  ranges:
    tpot: [0.8, 1.41]
    throughput: [0.65, 1.22]
    ttft: [0.67, 2.18]
  efficiency: {products: 0.792, experts: 0.275, attention: 0.516, bandwidth: 0.821, elementwise: 0.433, host_link: 0.85,
    interconnect: 0.749, launch_seconds: 3.29e-06, step_seconds: 0.001, unpacking: 1.84, training: 1.0, kv_reading: 1.08,
    score_flops: 249.0, collective_seconds: 3.44e-06, hop_seconds: 2.45e-07, request_seconds: 0.038, tokenising_seconds: 2.97e-06,
    sequence_seconds: 1.73e-05, eager_seconds: 0.000105}
tpu:
  runs: 63 published runs of 4 models on v6e, v7x
  generations: [TPU v6 lite, TPU7x]
  ranges:
    tpot: [0.88, 1.3]
    throughput: [0.81, 1.12]
    ttft: [0.86, 1.21]
  efficiency: {products: 0.675, experts: 0.312, attention: 0.539, bandwidth: 0.781, elementwise: 0.8, host_link: 0.85,
    interconnect: 0.75, launch_seconds: 3.9e-06, step_seconds: 0.001, unpacking: 2.0, training: 1.0, kv_reading: 0.634,
    score_flops: 250.0, collective_seconds: 3.59e-06, hop_seconds: 3.53e-07, request_seconds: 0.00952, tokenising_seconds: 1.98e-06,
    sequence_seconds: 1.76e-05, eager_seconds: 4.0e-05}
