name: job
model:
  layers:
  - init: {std: 0.5, type: gaussian}
    inputs: a
    name: left
    sharded: true
    table: ids
    type: embedding
    units: 3
  - init: {std: 0.5, type: gaussian}
    inputs: b
    name: right
    sharded: true
    table: ids
    type: embedding
    units: 3
  - init: {std: 0.5, type: gaussian}
    inputs: a
    lr_mult: 0.5
    name: own
    optimizer: {lr: 0.3, type: sgd}
    sharded: true
    type: embedding
    units: 3
  - inputs: [left, right]
    name: product
    type: multiply
  - inputs: [product, own]
    type: add
  - {type: flatten}
  - {init: 0.5, name: out, type: dense, units: 1}
  loss: mse
data:
  train:
    path: train.csv
    label: rating
    categorical: {a: a, b: b}
    scale: 1.0
    standardize: false
  test:
    path: test.csv
    label: rating
    categorical: {a: a, b: b}
    scale: 1.0
    standardize: false
  local: false
train: {steps: 7, batch: 10, seed: 2, micro_batch: 3, test_every: 5, test_at_start: false, shuffle: false, wrap: false}
optimizer:
  type: adagrad
  style: pytorch
  lr: 0.1
  initial_accumulator_value: 0.1
  clip_norm: 0.5
  schedule: {type: constant, warmup: 0}
sync: {mode: sync, codec: none}
cluster:
  cpu_workers: 0
  servers: 2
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
checkpoint: {every: 1000, keep: 3}
