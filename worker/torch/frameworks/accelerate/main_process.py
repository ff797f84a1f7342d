"""What an Accelerator does once for the whole job: it prints, logs and saves on the chief."""

import functools
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
from accelerate.logging import MultiProcessAdapter
from torch import nn

from pscluster.worker.torch.frameworks.accelerate.run import Run

log = logging.getLogger(__name__)


class MainProcess(accelerate.Accelerator):
    """Each worker believes that it is alone, and the job's chief is the main process. That may change."""

    _run: Run | None = None
    """It is None outside a job, where all methods are Accelerate's."""

    def _enter_job(self, run: Run) -> None:
        self._run, run.driver.on_lead = run, self._take_over
        self._tracker_arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self._owed: tuple[int, list[Callable[[], object]]] = 0, []
        """The saves that the chief may not have made, and the step after which the script asked for them."""
        MultiProcessAdapter._should_log = staticmethod(
            lambda only_main: self.is_main_process or not only_main
        )
        self._is_heir = not run.driver.is_chief
        self._follows_saves = False
        """Whether the script calls `save_state` on the other workers too."""
        self._is_saving = self._has_warned = self._has_trackers = False

    @property
    def is_main_process(self) -> bool:
        if self._run is None:
            return bool(super().is_main_process)
        return self._is_saving or (self._run.driver.is_chief and not self._run.is_echo)

    @property
    def is_local_main_process(self) -> bool:
        return self.is_main_process if self._run else bool(super().is_local_main_process)

    @property
    def is_last_process(self) -> bool:
        return self.is_main_process if self._run else bool(super().is_last_process)

    @property
    def caught_up(self) -> bool:
        """False while a worker that has joined or resumed passes through the epochs that lie in the past."""
        return self._run is None or self._run.driver.caught_up

    def on_main_process(self, function: Callable[..., Any]) -> Any:
        return self._if_main(function) if self._run else super().on_main_process(function)

    def on_local_main_process(self, function: Callable[..., Any]) -> Any:
        return self._if_main(function) if self._run else super().on_local_main_process(function)

    def on_last_process(self, function: Callable[..., Any]) -> Any:
        return self._if_main(function) if self._run else super().on_last_process(function)

    def print(self, *args: Any, **options: Any) -> None:
        if self._run is None or self.is_main_process:
            super().print(*args, **options)

    def main_process_first(self) -> Any:
        """Before the job trains, one worker of each host goes ahead, and fills the caches for the others."""
        if self._run and not self._run.driver.has_joined:
            self._run.driver.is_first_on_host()
        return super().main_process_first()

    def local_main_process_first(self) -> Any:
        return self.main_process_first() if self._run else super().local_main_process_first()

    def wait_for_everyone(self) -> None:
        """Between two loops it waits for the chief, whose files a worker on its host may then read."""
        super().wait_for_everyone()
        if self._run and not (self._run.in_loop or self._is_saving):
            self._run.driver.wait_for_chief()

    # Trackers.

    def init_trackers(self, project_name: str, *args: Any, **options: Any) -> None:
        """Another worker starts them when it becomes the chief."""
        if self._run:
            self._run.notes.project, self._tracker_arguments = project_name, (args, options)
        if self._run is None or self._run.driver.is_chief:
            self._has_trackers = True
            super().init_trackers(project_name, *args, **options)

    def log(self, values: dict[str, Any], *args: Any, **options: Any) -> None:
        if self._run is None:
            super().log(values, *args, **options)
        elif self.is_main_process:
            self._take_over()
            super().log(values, *args, **options)
            self._run.driver.log({name: own for name, own in values.items() if name != "step"})

    # Files.

    def save(self, *args: Any, **options: Any) -> None:
        self._once(functools.partial(super().save, *args, **options))

    def save_model(self, *args: Any, **options: Any) -> None:
        self._once(functools.partial(super().save_model, *args, **options))

    def save_state(self, output_dir: str | None = None, *args: Any, **options: Any) -> Any:
        save, project = super().save_state, self.project_configuration
        if self._run is None:
            return save(output_dir, *args, **options)
        driver, number, folder = self._run.driver, project.iteration, output_dir
        self._follows_saves |= not driver.is_chief
        is_heir = project.automatic_checkpoint_naming and (self._is_heir or not driver.is_new_run)
        if project.automatic_checkpoint_naming:
            folders = Path(self.project_dir, "checkpoints")
            if is_heir and not self._follows_saves:  # It cannot know how many the earlier chief has written.
                ends = [own.name.rpartition("_")[2] for own in folders.glob("checkpoint_*")]
                number = max([number, *(int(own) + 1 for own in ends if own.isdigit())])
            folder = str(folders / f"checkpoint_{number}")

        def write() -> None:
            if not (driver.sees_gradient or self._has_warned):
                self._has_warned = True
                log.warning("save_state lacks the optimiser's state, which the servers hold; use --resume")
            if is_heir:
                shutil.rmtree(str(folder), ignore_errors=True)  # The earlier chief may have begun this one.
            later, project.iteration = project.iteration, number
            save(output_dir, *args, **options)
            project.iteration = later

        if not self._run.is_echo:
            project.iteration = number + 1
            self._once(write)
        return folder

    def load_state(self, input_dir: str | None = None, *args: Any, **options: Any) -> None:
        """Once the job trains, a worker that lacks the chief's files gets what they held from the chief."""
        run = self._run
        if run and run.driver.has_joined:
            if not run.driver.caught_up or run.is_void:
                return
            self.wait_for_everyone()
            folder = os.path.expanduser(input_dir or os.path.join(self.project_dir or "", "checkpoints"))
            if not (run.driver.is_chief or os.path.isdir(folder)):
                run.must_restart = f"its host has no {folder}, so it takes the chief's state"
                return run.driver.restart(run.must_restart) if run.in_loop else None
        super().load_state(input_dir, *args, **options)

    def _save_pretrained(self, plain: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
        """Some versions of transformers write whatever `is_main_process` is."""
        if self._is_saving or not any(model is own for whole in self._models for own in whole.modules()):
            return plain(model, *args, **options)
        options |= {"is_main_process": True} if "is_main_process" in options else {}
        return self._once(functools.partial(plain, model, *args, **options))

    def _once(self, save: Callable[[], Any]) -> Any:
        """The chief saves. Another worker remembers to, in case it is the chief before the next step."""
        run = self._run
        if run is None or self._is_saving:
            return save()
        run.notice_break()
        if self.is_main_process:
            return self._saving(save)
        if run.driver.shares_steps and run.driver.has_joined and run.driver.caught_up and not run.is_echo:
            step = run.driver.job.steps_done
            self._owed = step, [*(self._owed[1] if self._owed[0] == step else ()), save]
        return None

    def _saving(self, save: Callable[[], Any]) -> Any:
        self._is_saving = True
        try:
            return save()
        finally:
            self._is_saving = False

    def _take_over(self) -> None:
        assert self._run is not None
        (step, owed), (args, options) = self._owed, self._tracker_arguments
        self._owed = 0, []
        if self._run.notes.project is not None and not self._has_trackers:
            self.init_trackers(self._run.notes.project, *args, **options)
        for save in owed if owed and step == self._run.driver.job.steps_done else ():
            self._saving(save)

    def _if_main(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def if_main(*args: Any, **options: Any) -> Any:
            return function(*args, **options) if self.is_main_process else None

        return if_main
