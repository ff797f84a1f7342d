"""Lightning's own checkpoints: the chief writes them, and none is lost when the chief is."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.outputs import Outputs
from pscluster.worker.torch.frameworks.lightning.package import replaced

log = logging.getLogger(__name__)

STAMP = "pscluster"
"""The key under which a checkpoint says which run has written it, and what that run began with."""
_HERE = "<working folder>"


def portable(state: Any) -> Any:
    """Returns plain values whose paths do not name this host's working folder, which others lack."""
    return _with_prefix(state, os.getcwd(), _HERE)


def local(state: Any) -> Any:
    return _with_prefix(state, _HERE, os.getcwd())


def _with_prefix(state: Any, old: str, new: str) -> Any:
    if isinstance(state, Mapping):
        return {_with_prefix(key, old, new): _with_prefix(own, old, new) for key, own in state.items()}
    if isinstance(state, list):
        return [_with_prefix(own, old, new) for own in state]
    is_below = isinstance(state, str) and f"{state}{os.sep}".startswith(f"{old}{os.sep}")
    return new + state.removeprefix(old) if is_below else state


class _Spare(NamedTuple):
    checkpoint: dict[str, Any]
    options: Any
    frozen: list[tuple[Tensor, int]]
    """The tensors that were not copied, with their counts of edits."""


class Checkpoints:
    """On the chief it writes and removes the files. On the others it keeps a spare of each in host memory.

    A spare goes when the next step shows that the chief has got past it. That of the best checkpoint stays if
    the file is not on this host.
    """

    def __init__(self, pl: Any, driver: Driver, outputs: Outputs) -> None:
        self._pl, self._driver, self._outputs = pl, driver, outputs
        self.trainer: Any = None
        self.taken: set[str] = set()
        """The files in the callbacks' folders. All workers choose a new name by this, and so the same one."""
        self.is_from_own_run = False
        """Whether `ckpt_path` is a file that this run has written over the one that it began with."""
        self._spares: dict[str, _Spare] = {}
        self._removed: set[str] = set()
        self._start: dict[str, Any] | None = None

    @property
    def callbacks(self) -> list[Any]:
        return [own for own in self.trainer.callbacks if isinstance(own, self._pl.callbacks.ModelCheckpoint)]

    def attach(self, stack: contextlib.ExitStack) -> None:
        """Comes before `fit` chooses a checkpoint to begin with."""
        connector = self.trainer._checkpoint_connector
        stack.enter_context(
            replaced(connector, resume_start=functools.partial(self._read_start, connector.resume_start))
        )
        self._driver.at_late_lead(self.make_up)

    def begin(self, stack: contextlib.ExitStack) -> None:
        """Comes when the callbacks know their folders."""
        for own in self.callbacks if self._driver.shares_steps else ():
            stack.enter_context(replaced(own, file_exists=lambda path, _: path in self.taken))
            if own._fs.exists(own.dirpath):
                names = map(os.path.basename, own._fs.ls(own.dirpath, detail=False))
                self.taken |= {os.path.join(own.dirpath, name) for name in names}

    def save(self, checkpoint: dict[str, Any], path: Any, options: Any) -> None:
        checkpoint[STAMP] = {"run": self._driver.run_number, "start": self._start}
        self.taken.add(str(path))
        self._removed.discard(str(path))
        if self._outputs.is_heard:
            self._write(checkpoint, path, options)
        elif self._driver.shares_steps and self._driver.has_joined:
            self._spares[str(path)] = self._spare(checkpoint, options)

    def remove(self, path: Any) -> None:
        self.taken.discard(str(path))
        self._spares.pop(str(path), None)
        if self._outputs.is_heard:
            self.trainer.strategy.checkpoint_io.remove_checkpoint(path)
        else:
            self._removed.add(str(path))

    def forget(self) -> None:
        """A step has ended, so the chief has written all that came before it."""
        if self._spares:
            best = {own.best_model_path for own in self.callbacks if own.monitor}
            remote = {path for path in best & self._spares.keys() if not os.path.exists(path)}
            self._spares = {path: self._spares[path] for path in remote}
        self._removed.clear()

    def make_up(self) -> None:
        """Does what the former chief may not have done, or has done only on its own host."""
        spares, self._spares = self._spares, {}
        for path, spare in spares.items():
            if all(tensor._version == edits for tensor, edits in spare.frozen):
                self._write(spare.checkpoint, path, spare.options)
            else:
                log.warning("the chief was lost, and this host may lack %s", path)
        while self._removed:
            self.trainer.strategy.checkpoint_io.remove_checkpoint(self._removed.pop())

    def recall(self) -> None:
        """Outside sync mode, a new chief takes the callbacks' state from the run's newest checkpoint."""
        folders = {own.dirpath for own in self.callbacks if os.path.isdir(own.dirpath)}
        files = [entry.path for own in folders for entry in os.scandir(own) if entry.name.endswith(".ckpt")]
        for path in sorted(filter(os.path.exists, files), key=os.path.getmtime, reverse=True):
            with contextlib.suppress(Exception):  # The former chief may have died while it wrote this one.
                found = self.trainer.strategy.load_checkpoint(path)
                if found[STAMP]["run"] == self._driver.run_number:
                    return self._pl.trainer.call._call_callbacks_load_state_dict(self.trainer, found)
        return None

    def check_start(self) -> None:
        """Comes if the job has had no state for this worker."""
        if self.is_from_own_run:
            raise InputError(
                f"the job must begin again at {self.trainer.ckpt_path}, and has written over that file. "
                "Start a new run, which goes on from the file as it is now"
            )

    def _write(self, checkpoint: dict[str, Any], path: Any, options: Any) -> None:
        self.trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=options)

    def _spare(self, checkpoint: dict[str, Any], options: Any) -> _Spare:
        """Frozen parameters may be far larger than all the rest, so they are not copied."""
        params = self.trainer.lightning_module.parameters()
        places, frozen = {own.data_ptr() for own in params if not own.requires_grad}, []

        def copy(tensor: Tensor) -> Tensor:
            if tensor.is_sparse or tensor.data_ptr() not in places:
                return tensor.detach().to("cpu", copy=True)
            frozen.append((tensor, tensor._version))
            return tensor

        copied = tree_map_only(Tensor, copy, checkpoint)
        if hasattr(checkpoint["state_dict"], "_metadata"):  # It has the versions of the layers.
            copied["state_dict"]._metadata = checkpoint["state_dict"]._metadata
        return _Spare(copied, options, frozen)

    def _read_start(self, stock: Callable[..., None], *args: Any, **options: Any) -> None:
        """A worker that joins or resumes must begin as the first ones did, though `last.ckpt` is another now.

        So each checkpoint has the counters and rates of the one that its run began with.
        The job brings the rest.
        """
        stock(*args, **options)
        connector = self.trainer._checkpoint_connector
        found = connector._loaded_checkpoint
        if found.get(STAMP, {}).get("run") == self._driver.run_number:
            self._start = found[STAMP]["start"]
            self.is_from_own_run = self._start is not None
            if self._start is None:
                connector._loaded_checkpoint, connector._ckpt_path = {}, None
            else:
                start = tree_map(lambda own: own, self._start)
                for own, now in zip(start["optimizer_states"], found["optimizer_states"], strict=True):
                    # The job replaces the moments, but workers compare whether there are any.
                    params = {number for group in own["param_groups"] for number in group["params"]}
                    own["state"] = {number: now["state"][number] for number in params & now["state"].keys()}
                found |= start
        elif "optimizer_states" in found:
            names = "loops", "lr_schedulers", "callbacks", type(self.trainer.precision_plugin).__qualname__
            start = {name: found[name] for name in names if name in found}
            start["optimizer_states"] = [own | {"state": {}} for own in found["optimizer_states"]]
            callbacks = found.get("callbacks", {})
            start["callbacks"] = {key: own for key, own in callbacks.items() if "Checkpoint" in key}
            self._start = tree_map(lambda own: own, start)
