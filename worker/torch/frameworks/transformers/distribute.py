"""Where a script with a `Trainer` enters the job, and what is refused there."""

from typing import Any, TypeVar

import transformers

from pscluster.common.errors import InputError
from pscluster.launching import in_job
from pscluster.worker.torch.frameworks.hooks import check_hooks, refuse_other_launchers
from pscluster.worker.torch.frameworks.transformers.trainer import InJob

AnyTrainer = TypeVar("AnyTrainer")

TESTED = "transformers>=5.8,<5.28"
_HOOKS = {
    "_run_epoch": "model, epoch, train_dataloader, steps_in_epoch, num_update_steps_per_epoch, trial, "
    "ignore_keys_for_eval, start_time, resume_from_checkpoint, epochs_trained, "
    "steps_trained_in_current_epoch",
    "_maybe_log_save_evaluate": "tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, "
    "learning_rate",
    "_clip_grad_norm": "model",
    "_get_grad_norm": "model, grad_norm",
    "_get_learning_rate": "",
    "_track_num_input_tokens": "inputs",
    "_save_checkpoint": "model, trial",
    "_load_best_model": "",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_scaler": "checkpoint",
    "get_batch_samples": "epoch_iterator, num_batches, device",
}
_OWN_LOOPS = ("_run_epoch", "_inner_training_loop")


def distribute(trainer: AnyTrainer, *, export: str | None = None) -> AnyTrainer:
    """Makes the trainer train in the job that has started this script, and returns it.

    The job gets the model that the trainer would have trained in one process. Under plain `python` the
    trainer is left as it is. `export` is as for `pscluster.torch.join`; a peft model's default is "trained".
    Raises InputError for a setting that cannot be honoured.
    """
    own: Any = trainer
    if not isinstance(own, transformers.Trainer):
        raise InputError(f"distribute() takes a transformers.Trainer, not a {type(own).__name__}")
    refuse_other_launchers()
    _refuse_sharding(own)
    if not in_job() or isinstance(own, InJob):
        return trainer
    hooks = {(transformers.Trainer, name): arguments for name, arguments in _HOOKS.items()}
    check_hooks("transformers", transformers.__version__, hooks, TESTED)
    _refuse_settings(own)
    kind = type(own)
    own.__class__ = type(kind.__name__, (InJob, kind), {"__module__": kind.__module__})
    own.enter_job(export)
    return trainer


def _refuse_sharding(trainer: Any) -> None:
    args = trainer.args
    settings = {
        "deepspeed": args.deepspeed or trainer.is_deepspeed_enabled,
        "fsdp": args.fsdp or trainer.is_fsdp_enabled,
        "parallelism_config": args.parallelism_config,
    }
    for name in (name for name, value in settings.items() if value):
        raise InputError(
            f"{name} shards a model among fixed processes, and each of pscluster's workers holds a whole "
            f"one. Remove {name} from the TrainingArguments; to save memory, use peft, gradient "
            "checkpointing or a smaller batch with gradient accumulation"
        )


def _refuse_settings(trainer: Any) -> None:
    args, kind = trainer.args, type(trainer)
    optimizer = str(getattr(args.optim, "value", args.optim))
    if "lomo" in optimizer or "layerwise" in optimizer:
        raise InputError(
            f"optim={optimizer} updates during backward, when a worker has only a part of the batch's "
            "gradient; choose an optimiser that does not, such as adamw_torch or adafactor"
        )
    if args.auto_find_batch_size:
        raise InputError(
            "auto_find_batch_size would give each worker another batch; remove it. A worker that runs out of "
            "memory takes the same batch in smaller passes"
        )
    for name in _OWN_LOOPS:
        if getattr(kind, name) is not getattr(transformers.Trainer, name):
            raise InputError(
                f"{kind.__name__} has its own {name}, and pscluster must run that loop; move the changes to "
                "training_step, compute_loss or a callback"
            )
    for base in kind.__mro__:
        if base.__module__.startswith("trl.") and hasattr(base, "_generate_and_score_completions"):
            raise InputError(
                f"{base.__name__} generates in groups that span a batch, which workers cannot split; run it "
                "under plain python"
            )
