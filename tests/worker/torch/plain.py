"""The oracle: a recipe in one plain PyTorch process, on whole batches in the job's order."""

import copy
import warnings

import torch

from pscluster.worker.training.sample_order import BatchOrder
from tests.worker.torch.recipes import Training


def train_plainly(recipe, device="cpu"):
    """Returns the model, and the loss of each step that changed it."""
    torch.set_num_threads(1)
    run, losses = Training(recipe, device), {}
    order = BatchOrder(recipe.samples, recipe.data["batch"], 0, recipe.data.get("shuffle", True))
    for step in range(recipe.steps):
        run.begin_step(step)
        epoch, number = divmod(step, recipe.steps_per_epoch)
        batch = run.data[order.indices(epoch * order.steps_per_epoch + number)]
        if step != recipe.poisoned:
            run.optimizer.zero_grad()
            loss, _ = run.loss(run.net, batch, step, faulty=True)
            run.scaler.scale(loss).backward()
            run.scaler.unscale_(run.optimizer)
            if recipe.clip_norm:
                torch.nn.utils.clip_grad_norm_(run.net.parameters(), recipe.clip_norm)
            run.scaler.step(run.optimizer)
            run.scaler.update()
            if loss.isfinite():
                losses[step + 1] = loss.item()
        if run.scheduler:
            with warnings.catch_warnings(action="ignore"):  # That the first steps overflowed.
                run.scheduler.step()
    return run.net.cpu(), losses


def assert_same(found, net, recipe):
    """`found` must load strictly, have the same types, and be equal to within the recipe's tolerance."""
    copy.deepcopy(net).load_state_dict(found, strict=True)
    follows_split = {"watch.running_var"}
    if recipe.tokens:  # Buffers are averaged with the gradient's weights, and batch norm counts samples.
        follows_split.add("watch.running_mean")
    if "micro_batch" in recipe.data:
        follows_split |= {"watch.running_mean", "watch.num_batches_tracked"}
    constant = ("frozen.", "unused.", "narrow", "position", "mask", "flags", "large")
    worst = 0.0
    for name, expected in net.state_dict().items():
        assert found[name].dtype == expected.dtype, name
        if name.startswith(constant):
            assert torch.equal(found[name], expected), name
        elif name not in follows_split and expected.numel():
            gap = (found[name] - expected).abs().max().item()
            assert gap <= recipe.tolerance, f"{name} is off by {gap}"
            worst = max(worst, gap)
    print(f"largest difference {worst:.1e}")
