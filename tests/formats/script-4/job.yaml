name: script_with_state
script: ../script_with_state.py
args: []
train: {steps: 10}
sync: {mode: sync, codec: none}
cluster:
  cpu_workers: 0
  update: auto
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
