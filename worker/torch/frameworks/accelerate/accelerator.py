"""The class that a script takes in place of Accelerate's."""

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import accelerate
import torch
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.launching import in_job
from pscluster.worker.torch.frameworks.accelerate.main_process import MainProcess
from pscluster.worker.torch.frameworks.accelerate.prepared import (
    JobLoader,
    JobOptimizer,
    JobScheduler,
    intercept,
)
from pscluster.worker.torch.frameworks.accelerate.run import Run
from pscluster.worker.torch.frameworks.hooks import check_hooks, refuse_other_launchers
from pscluster.worker.torch.state.measures import norms

TESTED = "accelerate>=1.10,<1.17"
_SHARDING = {
    "deepspeed_plugin": "ACCELERATE_USE_DEEPSPEED",
    "deepspeed_plugins": "ACCELERATE_USE_DEEPSPEED",
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "torch_tp_plugin": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}
_clip_norm, _clip_value = torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_


def _refuse_settings(given: dict[str, Any]) -> None:
    for name, variable in _SHARDING.items():
        is_set = os.environ.get(variable, "").lower() == "true"
        if given.get(name) is not None or is_set:
            raise InputError(
                f"{variable if is_set else name} spreads one model over several processes, and each "
                "of pscluster's workers has the whole model; remove it, or use `accelerate launch`"
            )
    if str(given.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        raise InputError("fp8 takes its scales from one worker's part of a batch; use mixed_precision='bf16'")
    if getattr(given.get("dataloader_config"), "use_stateful_dataloader", False):
        raise InputError("the job keeps the loader's place itself; remove use_stateful_dataloader")


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


class Accelerator(MainProcess):
    """Equivalent to Accelerate's class in one process. Under plain `python` it is that class.

    `export` is "all", or "trained" to leave frozen tensors out of the run's checkpoints and model. The latter
    is the default for a peft model.
    """

    def __init__(self, *args: Any, export: str | None = None, **options: Any) -> None:
        refuse_other_launchers()
        if export not in (None, "all", "trained"):
            raise InputError(f"export must be 'all' or 'trained', not {export!r}")
        if in_job():
            _refuse_settings(inspect.signature(super().__init__).bind(*args, **options).arguments)
        super().__init__(*args, **options)
        if in_job():
            lists = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects", "step")
            hooks = {(self, name): "" for name in lists}
            hooks |= {(self.gradient_state, f"_{own}_dataloader"): "dataloader" for own in ("add", "remove")}
            check_hooks("accelerate", accelerate.__version__, hooks, TESTED)
            self._enter_job(Run(self, export))

    def prepare_model(self, *args: Any, **options: Any) -> Any:
        model = super().prepare_model(*args, **options)
        if self._run:
            intercept(nn.Module, "zero_grad", self._zero_grad)
            intercept(type(getattr(model, "_orig_mod", model)), "save_pretrained", self._save_pretrained)
        return model

    def prepare_optimizer(self, *args: Any, **options: Any) -> Any:
        optimizer = super().prepare_optimizer(*args, **options)
        if self._run:
            check_hooks("accelerate", accelerate.__version__, {(optimizer, "_is_overflow"): ""}, TESTED)
            optimizer.__class__, optimizer.run = JobOptimizer, self._run
        return optimizer

    def prepare_scheduler(self, *args: Any, **options: Any) -> Any:
        scheduler = super().prepare_scheduler(*args, **options)
        if self._run and not self._run.driver.shares_steps:
            scheduler.__class__, scheduler.run = JobScheduler, self._run
        return scheduler

    def prepare_data_loader(self, data_loader: Any, *args: Any, **options: Any) -> Any:
        if type(data_loader) is JobLoader:
            return data_loader
        stock = super().prepare_data_loader(data_loader, *args, **options)
        if self._run is None:
            return stock
        hooks = {(stock, name): "" for name in ("base_dataloader", "iteration", "end_of_dataloader", "reset")}
        check_hooks("accelerate", accelerate.__version__, hooks, TESTED)
        return JobLoader(self._run, stock, stock.base_dataloader)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if type(dataloader) is not JobLoader:
            return super().skip_first_batches(dataloader, num_batches)
        stock = super().skip_first_batches(dataloader.stock, num_batches)
        return JobLoader(dataloader.run, stock, dataloader.plain, dataloader.skipped + num_batches)

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self._run is None:
            super().backward(loss, **options)
        else:
            self._run.backward(loss, **options)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """The tensor that it returns has the norm of this pass's gradient, and after the step the whole's."""
        if self._run is None or self._run.has_whole_gradient:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        params = _listed(parameters)
        grads = [param.grad for param in params if param.grad is not None and not param.grad.is_sparse]
        norm = norms(grads).norm() if grads else torch.zeros((), device=self.device)
        if self.scaler and self.scaler._scale is not None:
            norm /= self.scaler._scale
        limit = float(max_norm) if norm_type == 2 else None
        self._run.clip(params, lambda: norm.copy_(_clip_norm(params, max_norm, norm_type)), limit)
        return norm

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        if self._run is None or self._run.has_whole_gradient:
            super().clip_grad_value_(parameters, clip_value)
        else:
            params = _listed(parameters)
            self._run.clip(params, lambda: _clip_value(params, clip_value), None)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Where clipping is put off until the step, so is this."""
        if self._run is None or self._run.has_whole_gradient:
            super().unscale_gradients(optimizer)

    def check_trigger(self) -> bool:
        """A trigger from a step that will be done again does not count."""
        return bool(super().check_trigger()) and not (self._run and self._run.is_void)

    def _zero_grad(self, plain: Callable[..., None], model: nn.Module, *args: Any, **options: Any) -> None:
        if self._run and any(model is own for own in self._models):
            self._run.zero_grad(list(model.parameters()))
        plain(model, *args, **options)
