# A GRU that predicts the next character of Shakespeare's plays. Its test loss is in nats a character.
# The first run downloads 1.1 MB. If you have input.txt: ps-launch char-gru --set data.folder=DIR
# Then: ps-model predict runs/char-gru-DATE-TIME --prompt "ROMEO:"
# The plays are in the public domain; Andrej Karpathy compiled this file for char-rnn.
name: char-gru
model:
  inputs: [50]
  layers:  # For another text, set `vocabulary` and the last `units` to the number of its characters.
    - {type: one_hot, vocabulary: 65}
    - {type: gru, name: gru, units: 128, init: xavier}
    - {type: dense, name: fc, units: 65}
  loss: softmax_cross_entropy
data:
  train:
    format: text
    window: 50
    path:
      url: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
      sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  holdout: 0.1
train: {steps: 1000, batch: 32, seed: 1, test_every: 250}
optimizer: {type: adam, lr: 0.003}
