"""Lightning is published under two names, each with classes of its own. A script may use either."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.hooks import check_hooks

NAMES = ("lightning.pytorch", "pytorch_lightning")
TESTED = ">=2.5.1,<2.7"
_MISSING = object()


def packages() -> list[Any]:
    """Returns the packages that the script has imported; or else the first one that is installed."""
    names = [name for name in NAMES if name in sys.modules]
    names = names or [name for name in NAMES if importlib.util.find_spec(name.partition(".")[0])][:1]
    if not names:
        raise InputError("pscluster.lightning needs Lightning; run: pip install 'pscluster[lightning]'")
    return [importlib.import_module(name) for name in names]


def package_of(thing: object) -> Any:
    """Returns the package that has the class of a trainer or an accelerator, or one of its bases."""
    modules = [kind.__module__ for kind in type(thing).__mro__]
    return next(sys.modules[name] for name in NAMES if any(own.startswith(f"{name}.") for own in modules))


def is_built_in(thing: object) -> bool:
    """Whether this class is Lightning's own."""
    return str(getattr(thing, "__module__", "")).startswith(("lightning", "pytorch_lightning"))


def with_hook(trainer: Any, *hooks: str) -> list[Any]:
    """Returns those of the module and the callbacks that override one of these hooks, but no progress bar."""
    pl = package_of(trainer)
    bases = [(trainer.lightning_module, pl.LightningModule)]
    bases += [
        (own, pl.Callback) for own in trainer.callbacks if not isinstance(own, pl.callbacks.ProgressBar)
    ]
    return [
        own
        for own, base in bases
        for hook in hooks
        if hasattr(base, hook) and getattr(getattr(own, hook), "__func__", None) is not getattr(base, hook)
    ]


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Gives an object or a module these attributes for a while."""
    own = vars(owner)
    earlier = {name: own.get(name, _MISSING) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is _MISSING:
                del own[name]
            else:
                own[name] = value


def check_version(trainer: Any) -> None:
    """Raises InputError if a private name of Lightning's that the adapter relies on has changed."""
    pl, fit = package_of(trainer), trainer.fit_loop
    epoch, figures = fit.epoch_loop, trainer._logger_connector
    names = [
        (pl.trainer.call, "_call_callback_hooks:trainer, hook_name;_call_strategy_hook:trainer, hook_name"),
        (pl.trainer.call, "_call_lightning_module_hook:trainer, hook_name"),
        (pl.loops.fit_loop, "_select_data_fetcher:trainer, stage"),
        (pl.utilities.combined_loader, "_SUPPORTED_MODES"),
        (pl.loops.fetchers, "_PrefetchDataFetcher"),
        (pl.loggers.utilities, "_log_hyperparams:trainer"),
        (pl.loggers.csv_logs.ExperimentWriter, "_check_log_dir_exists"),
        (pl.callbacks.ModelCheckpoint, "file_exists:filepath, trainer"),
        (trainer._signal_connector, "register_signal_handlers"),
        (trainer._data_connector, "prepare_data"),
        (trainer._checkpoint_connector, "_select_ckpt_path"),
        (trainer.precision_plugin, "_after_closure:model, optimizer"),
        (figures, "on_batch_start:batch;on_batch_end;update_train_step_metrics;log_metrics:metrics, step"),
        (figures, "_first_loop_iter;_current_fx;_callback_metrics;_logged_metrics;_progress_bar_metrics"),
        (fit, "run;setup_data;on_advance_end;_last_train_dl_reload_epoch;epoch_progress"),
        (epoch, "run:data_fetcher;advance:data_fetcher;on_advance_end:data_fetcher;on_iteration_done"),
        (epoch, "_should_check_val_fx:data_fetcher;_build_kwargs:kwargs, batch, batch_idx"),
        (epoch, "update_lr_schedulers:interval, update_plateau_schedulers;_batches_that_stepped"),
        (type(epoch._results), "log:fx, name, value"),
        (epoch.automatic_optimization, "output_result_cls;optim_progress;_on_before_zero_grad:optimizer"),
        (epoch.manual_optimization, "run:kwargs;optim_step_progress"),
        (epoch.val_loop, "on_run_end;_on_evaluation_epoch_end;_evaluation_step;_logged_outputs;_has_run"),
    ]
    name = pl.__name__.partition(".")[0]
    for owner, listed in names:
        hooks = dict(hook.partition(":")[::2] for hook in listed.split(";"))
        check_hooks(name, pl.__version__, {(owner, h): a for h, a in hooks.items()}, f"{name}{TESTED}")
