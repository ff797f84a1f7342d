"""The cures that the core's messages give to a script for Lightning."""

import re

_AFTER = {
    "was edited after backward()": (
        ". Edit gradients in on_before_optimizer_step, which sees those of the whole batch"
    ),
    "compares the samples of a batch": (
        ". With `--set train.pieces=1`, one worker computes each batch whole; with more pieces, the loss "
        "compares within each"
    ),
    "that the job does not know": ". Return every optimiser from configure_optimizers",
    "optimizer.step() would change": "; step the optimisers that self.optimizers() returns, as they are",
    "adds to gradients from before": "; call the optimiser's zero_grad() before each manual_backward()",
    "no parameter has a gradient": "; call manual_backward() before the optimiser's step()",
    "were clipped along with": "; clip each optimiser's parameters just before its own step()",
    "the workers disagree in step": (
        ". Let a change of the optimiser depend only on the trainer's counters, on validation, and on what "
        "training_step gives to self.log"
    ),
    "at different places in the script": (
        ". Let trainer.should_stop and the choice of an optimiser depend only on the trainer's counters, on "
        "validation, and on what training_step gives to self.log"
    ),
    "takes the model's state_dict": ". Take it in on_train_epoch_end, and not in on_train_epoch_start",
}
"""Each takes the place of what follows the clause that has these words."""
CURES = {rf"({re.escape(words)}.*?)[.;] .*": rf"\1{cure}" for words, cure in _AFTER.items()}
