name: fixture
model:
  layers:
  - {type: dense, name: fc1, units: 4}
  - {type: batch_norm, name: bn}
  - {type: tanh}
  - {type: dense, name: fc2, units: 10}
  loss: softmax_cross_entropy
data:
  train: {path: 'pscluster:data/digits.csv.gz', label: -1, scale: 0.0625, standardize: false}
  local: false
train: {steps: 10, batch: 32, seed: 1, test_at_start: false, shuffle: true, wrap: false}
optimizer:
  type: adam
  style: pytorch
  lr: 0.01
  schedule: {type: constant, warmup: 0}
sync: {mode: sync, codec: none}
cluster:
  cpu_workers: 0
  gpus: none
  gpus_optional: false
  balance: auto
  transport: auto
  status_address: 127.0.0.1
  status_port: 0
  env: []
  max_restarts: 3
  session_timeout: 4.0
  stall_timeout: 30.0
  start_timeout: 120.0
  recovery_timeout: 120.0
  step_timeout: 3600.0
checkpoint: {every: 1000, minutes: 10.0, keep: 3}
