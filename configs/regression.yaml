# A small net that estimates body fat from a tape measure and scales.
# It reads bodyfat.csv in the working folder: StatLib's body fat table of 252 men, with a header that
# names the columns Bodyfat and Density. That table is for non-commercial use, so it is not included.
# For a table of your own:
#   ps-launch regression --set data.train.path=FILE --set data.train.label=COLUMN --set data.train.ignore=null
name: regression
model:
  layers:
    - {type: dense, name: fc1, units: 10}
    - {type: tanh}
    - {type: dense, name: fc2, units: 1}
  loss: mse
data:
  train:
    path: bodyfat.csv
    label: Bodyfat
    ignore: Density  # The label was computed from it.
    standardize: true
  holdout: 0.2
train: {steps: 400, batch: 32}
optimizer: {type: sgd, lr: 0.002, momentum: 0.5}
cluster: {workers: 2, servers: 2, gpus: none}
