"""Lets the chief alone write a trainer's logs, and lets the next chief go on in the same files."""

import contextlib
import csv
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.package import replaced


class Outputs:
    """Owns Lightning's idea of this process's rank, which is 0 on the chief and 1 on all others.

    The others keep the rows that they would have logged since the last step, in case the chief dies first.
    """

    def __init__(self, pl: Any, driver: Driver, *, is_after_fit: bool) -> None:
        self._pl, self._driver = pl, driver
        self._trainer: Any = None
        self._held: list[tuple[Any, dict[str, Any], int | None]] = []
        self._is_muted = False
        self._written: dict[int, set[tuple[str, frozenset[str]]]] = {}
        """For each CSVLogger, the steps and the names of the rows that an earlier chief has written."""
        # On a resume, the chief must learn the run's folder before its loggers make a new one.
        self._hear(driver.is_chief and (driver.is_new_run or is_after_fit))

    def attach(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._trainer, self._written, connector = trainer, {}, trainer._logger_connector
        for logger in trainer.loggers:
            stack.enter_context(
                replaced(logger, log_metrics=functools.partial(self._log, logger, logger.log_metrics))
            )
        stack.enter_context(
            replaced(connector, log_metrics=functools.partial(self._show, connector.log_metrics))
        )

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Surrounds hooks that have been called for the same thing before, here or on another worker."""
        earlier, self._is_muted = (self.is_heard, self._is_muted), True
        self._hear(False)
        try:
            yield
        finally:
            self._hear(earlier[0])
            self._is_muted = earlier[1]

    def versions(self) -> list[Any]:
        return [own.version for own in self._in_folders()]

    def adopt(self, versions: list[Any], among: list[Any]) -> None:
        """Gives the loggers that are `among` these what `versions` has returned on the chief."""
        for logger, version in zip(self._in_folders(), versions, strict=False):
            if logger in among:
                logger._version = version

    def newest_versions(self) -> list[Any]:
        """Outside sync mode, no worker is told the chief's folders. They are taken to be the newest ones."""
        return [max(own._get_next_version() - 1, 0) for own in self._in_folders()]

    def forget(self) -> None:
        """Drops the rows that were kept, as when a step shows that the chief has written them."""
        self._held.clear()

    def fall_silent(self) -> None:
        self._hear(False)

    def lead(self) -> None:
        """This worker has become the chief."""
        trainer, held, self._held = self._trainer, self._held, []
        self._hear(True)
        is_new = any(not os.path.isdir(own.log_dir) for own in self._in_folders())
        for logger in trainer.loggers:
            if isinstance(logger, self._pl.loggers.CSVLogger):
                self._reopen(logger)
        if is_new or len(self._in_folders()) < len(trainer.loggers):
            self._pl.loggers.utilities._log_hyperparams(trainer)
        for logger, metrics, step in held:
            logger.log_metrics(metrics, step)
        if bar := trainer.progress_bar_callback:
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            bar.on_train_epoch_start(trainer, trainer.lightning_module)

    def _hear(self, is_heard: bool) -> None:
        self.is_heard = is_heard
        self._pl.utilities.rank_zero_only.rank = int(not is_heard)

    def _in_folders(self) -> list[Any]:
        kinds = self._pl.loggers.CSVLogger, self._pl.loggers.TensorBoardLogger
        return [own for own in self._trainer.loggers if isinstance(own, kinds)]

    def _reopen(self, logger: Any) -> None:
        """A CSVLogger would delete the file that it finds."""
        writer_class = self._pl.loggers.csv_logs.ExperimentWriter
        kind = type("ExperimentWriter", (writer_class,), {"_check_log_dir_exists": lambda _: None})
        writer = logger._experiment = kind(logger.log_dir)
        if writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                rows = csv.DictReader(file)
                writer.metrics_keys = list(rows.fieldnames or ())
                self._written[id(logger)] = {(row["step"], frozenset(filter(row.get, row))) for row in rows}

    def _log(
        self, logger: Any, stock: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None
    ) -> None:
        if not self.is_heard:
            if not self._is_muted and self._driver.shares_steps:
                self._held.append((logger, dict(metrics), step))
            return
        prefix = f"{logger._prefix}-" if getattr(logger, "_prefix", "") else ""
        row = str(step), frozenset(["step", *(f"{prefix}{name}" for name in metrics)])
        if row not in self._written.get(id(logger), ()):
            stock(metrics, step)
            if isinstance(logger, self._pl.loggers.CSVLogger):
                logger.save()  # A row that waits in memory would die with the chief.

    def _show(self, stock: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self.is_heard:
            self._driver.log(metrics)
        stock(metrics, step)
