# AlexNet, with the net and the solver settings of Caffe's bvlc_alexnet.
# It reads imagenet/train and imagenet/val in the working folder, each with a subfolder of images for each
# of at most 1,000 classes. For other folders: --set data.train.path=DIR --set data.test.path=DIR
# LMDBs of 256x256 images are much quicker to read. For Caffe's, whose pixels are BGR:
#   --set 'data.train={path: train_lmdb, mean: [104, 117, 123], crop: 227, mirror: true}'
#   --set 'data.test={path: val_lmdb}'
name: alexnet
model:
  inputs: [3, 227, 227]
  layers:  # Biases learn at twice the rate, and do not decay.
    - {type: conv, name: conv1, filters: 96, kernel: 11, stride: 4, init: {type: gaussian, std: 0.01}, lr_mult: [1, 2], decay_mult: [1, 0]}
    - {type: relu}
    - {type: lrn, name: norm1, size: 5, alpha: 0.0001, beta: 0.75}
    - {type: pool, name: pool1, mode: max, kernel: 3, stride: 2}
    - {type: conv, name: conv2, filters: 256, kernel: 5, padding: 2, groups: 2, init: {type: gaussian, std: 0.01}, bias_init: 0.1, lr_mult: [1, 2], decay_mult: [1, 0]}
    - {type: relu}
    - {type: lrn, name: norm2, size: 5, alpha: 0.0001, beta: 0.75}
    - {type: pool, name: pool2, mode: max, kernel: 3, stride: 2}
    - {type: conv, name: conv3, filters: 384, kernel: 3, padding: 1, init: {type: gaussian, std: 0.01}, lr_mult: [1, 2], decay_mult: [1, 0]}
    - {type: relu}
    - {type: conv, name: conv4, filters: 384, kernel: 3, padding: 1, groups: 2, init: {type: gaussian, std: 0.01}, bias_init: 0.1, lr_mult: [1, 2], decay_mult: [1, 0]}
    - {type: relu}
    - {type: conv, name: conv5, filters: 256, kernel: 3, padding: 1, groups: 2, init: {type: gaussian, std: 0.01}, bias_init: 0.1, lr_mult: [1, 2], decay_mult: [1, 0]}
    - {type: relu}
    - {type: pool, name: pool5, mode: max, kernel: 3, stride: 2}
    - {type: dense, name: fc6, units: 4096, init: {type: gaussian, std: 0.005}, bias_init: 0.1, lr_mult: [1, 2], decay_mult: [1, 0]}
    - {type: relu}
    - {type: dropout, rate: 0.5}
    - {type: dense, name: fc7, units: 4096, init: {type: gaussian, std: 0.005}, bias_init: 0.1, lr_mult: [1, 2], decay_mult: [1, 0]}
    - {type: relu}
    - {type: dropout, rate: 0.5}
    - {type: dense, name: fc8, units: 1000, init: {type: gaussian, std: 0.01}, lr_mult: [1, 2], decay_mult: [1, 0]}
    - {type: accuracy, name: top5, top_k: 5, phase: test}
  loss: softmax_cross_entropy
data:
  train: {format: images, path: imagenet/train, resize: 256, mean: [123, 117, 104], crop: 227, mirror: true}
  test: {format: images, path: imagenet/val, batch: 50}
train: {steps: 450000, batch: 256, seed: 1, test_every: 1000, precision: tf32}
optimizer:
  style: caffe
  type: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0005
  schedule: {type: step, step_size: 100000, gamma: 0.1}
checkpoint: {every: 10000}
