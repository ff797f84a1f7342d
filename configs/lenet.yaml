# LeNet on MNIST, with the net and the solver settings of Caffe's MNIST example.
# The first run downloads 12 MB. If you have the four files: ps-launch lenet --set data.folder=DIR
# MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges.
name: lenet
model:
  inputs: [1, 28, 28]
  layers:  # biases learn at twice the rate
    - {type: conv, name: conv1, filters: 20, kernel: 5, lr_mult: [1, 2]}
    - {type: pool, mode: max, kernel: 2, stride: 2}
    - {type: conv, name: conv2, filters: 50, kernel: 5, lr_mult: [1, 2]}
    - {type: pool, mode: max, kernel: 2, stride: 2}
    - {type: dense, name: fc1, units: 500, lr_mult: [1, 2]}
    - {type: relu}
    - {type: dense, name: fc2, units: 10, lr_mult: [1, 2]}
  loss: softmax_cross_entropy
data:
  train:
    scale: 0.00390625
    inputs:
      url:
        - https://ossci-datasets.s3.amazonaws.com/mnist/train-images-idx3-ubyte.gz
        - https://storage.googleapis.com/cvdf-datasets/mnist/train-images-idx3-ubyte.gz
      sha256: 440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609
    labels:
      url:
        - https://ossci-datasets.s3.amazonaws.com/mnist/train-labels-idx1-ubyte.gz
        - https://storage.googleapis.com/cvdf-datasets/mnist/train-labels-idx1-ubyte.gz
      sha256: 3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c
  test:
    inputs:
      url:
        - https://ossci-datasets.s3.amazonaws.com/mnist/t10k-images-idx3-ubyte.gz
        - https://storage.googleapis.com/cvdf-datasets/mnist/t10k-images-idx3-ubyte.gz
      sha256: 8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6
    labels:
      url:
        - https://ossci-datasets.s3.amazonaws.com/mnist/t10k-labels-idx1-ubyte.gz
        - https://storage.googleapis.com/cvdf-datasets/mnist/t10k-labels-idx1-ubyte.gz
      sha256: f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6
train: {steps: 10000, batch: 64, seed: 1, test_every: 500}
optimizer:
  type: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0005
  schedule: {type: inv, gamma: 0.0001, power: 0.75}
cluster: {workers: 2, servers: 2}
