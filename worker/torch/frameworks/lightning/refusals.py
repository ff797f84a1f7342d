"""What a Lightning script may ask for that a job cannot do, each with its cure."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.package import package_of, with_hook

_ON_WORKERS = "leave sync.mode and cluster.update at their defaults"


def training_loader(trainer: Any) -> DataLoader[Any]:
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader):
        raise InputError(
            f"the job splits one DataLoader's batches, and the training data is a {type(loader).__name__}. "
            "Pass one DataLoader; torch.utils.data.StackDataset or ConcatDataset can join several datasets"
        )
    return loader


def check_settings(trainer: Any, driver: Driver) -> None:
    """Raises InputError before the first step."""
    for refusal in _refusals(trainer, driver):
        raise InputError(refusal)


def _refusals(trainer: Any, driver: Driver) -> Iterator[str]:
    pl, module = package_of(trainer), trainer.lightning_module

    def has(*names: str) -> bool:
        kinds = tuple(getattr(pl.callbacks, name) for name in names)
        return any(isinstance(own, kinds) for own in trainer.callbacks)

    if pl.utilities.signature_utils.is_param_in_hook_signature(
        module.training_step, "dataloader_iter", explicit=True
    ):
        yield "the job deals out the batches, so training_step must take a batch, and not dataloader_iter"
    if any(isinstance(own, pl.core.optimizer._MockOptimizer) for own in trainer.optimizers):
        yield "a job needs an optimiser; return one from configure_optimizers"
    if any(isinstance(own, torch.optim.LBFGS) for own in trainer.optimizers):
        yield "LBFGS would search on one worker's samples; use another optimiser, or run the script alone"
    if has("StochasticWeightAveraging"):
        yield "StochasticWeightAveraging changes Lightning's loop; use the callback WeightAveraging instead"
    if has("LearningRateFinder", "BatchSizeFinder"):
        yield "Lightning's Tuner trains and goes back; run it under plain `python`, and use its result"
    if trainer.fit_loop.epoch_loop.batch_progress.current.completed % trainer.accumulate_grad_batches and (
        trainer.fit_loop.epoch_loop.restarting and not trainer.is_last_batch
    ):
        yield "the checkpoint was taken between two batches of one step; use one from the end of an epoch"
    if driver.has_peers and getattr(trainer, "_val_check_time_interval", None) is not None:
        yield "each worker has its own clock; give val_check_interval as a number of batches"
    if not module.automatic_optimization and not driver.on_workers:
        yield f"manual optimisation needs the optimisers on the workers, in sync mode; {_ON_WORKERS}"
    if not driver.sees_gradient:
        for own in with_hook(trainer, "on_before_optimizer_step", "configure_gradient_clipping"):
            yield (
                f"{type(own).__name__} has a hook that needs the whole batch's gradient, which only the "
                f"servers have; remove on_before_optimizer_step and configure_gradient_clipping, "
                f"or {_ON_WORKERS}"
            )
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            yield f"the servers clip only by norm; remove gradient_clip_algorithm, or {_ON_WORKERS}"
    if not driver.shares_steps:
        needs = {
            "trainer.fit(ckpt_path=...)": trainer.ckpt_path,
            "ReduceLROnPlateau": any(own.reduce_on_plateau for own in trainer.lr_scheduler_configs),
            "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
            "GradientAccumulationScheduler": has("GradientAccumulationScheduler"),
            "a fine-tuning callback": has("BaseFinetuning"),
            "training without max_epochs or max_steps": trainer.max_epochs == trainer.max_steps == -1,
        }
        for name in filter(needs.get, needs):
            yield f"{name} needs workers that take every step together; set sync.mode to sync"
