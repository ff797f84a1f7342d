# The "quick" net of Caffe's CIFAR-10 example, with both stages of its solver.
# It reads cifar10_train_lmdb and cifar10_test_lmdb in the working folder: 32x32 RGB images, as Caffe's
# example makes them. docs/tools.md has the commands that make them from the data set's binary version.
# CIFAR-10 is by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton.
name: cifar10
model:
  inputs: [3, 32, 32]
  layers:
    - {type: conv, name: conv1, filters: 32, kernel: 5, padding: 2, init: {type: gaussian, std: 0.0001}, lr_mult: [1, 2]}
    - {type: pool, mode: max, kernel: 3, stride: 2, ceil: true}
    - {type: relu}
    - {type: conv, name: conv2, filters: 32, kernel: 5, padding: 2, init: {type: gaussian, std: 0.01}, lr_mult: [1, 2]}
    - {type: relu}
    - {type: pool, mode: avg, kernel: 3, stride: 2, ceil: true}
    - {type: conv, name: conv3, filters: 64, kernel: 5, padding: 2, init: {type: gaussian, std: 0.01}, lr_mult: [1, 2]}
    - {type: relu}
    - {type: pool, mode: avg, kernel: 3, stride: 2, ceil: true}
    - {type: dense, name: ip1, units: 64, init: {type: gaussian, std: 0.1}, lr_mult: [1, 2]}
    - {type: dense, name: ip2, units: 10, init: {type: gaussian, std: 0.1}, lr_mult: [1, 2]}
  loss: softmax_cross_entropy
data:
  train:
    format: lmdb
    path: cifar10_train_lmdb
    color: rgb
    mean: [125.3, 123.0, 113.9]  # for each channel, where Caffe has one for each pixel
    classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  test: {format: lmdb, path: cifar10_test_lmdb}
train: {steps: 5000, batch: 100, seed: 1, test_every: 500}
optimizer:
  style: caffe
  type: sgd
  lr: 0.001
  momentum: 0.9
  weight_decay: 0.004
  schedule: {type: multistep, milestones: [4000], gamma: 0.1}
