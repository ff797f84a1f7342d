"""The user's side of a PyTorch job: the loops over batches, `step`, and what goes with them."""

import logging
import math
import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import MAX_SKIPPED_IN_A_ROW, MEAN, Model
from pscluster.worker.runtime.session import Session
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.checks import catching_up
from pscluster.worker.torch.data.arguments import LoopMaker
from pscluster.worker.torch.data.grouping import Grouping
from pscluster.worker.torch.data.loops import DataLoop, DatasetLoop
from pscluster.worker.torch.embedding import tables_in
from pscluster.worker.torch.evaluate import Evaluation
from pscluster.worker.torch.loop.batches import ScriptBatches
from pscluster.worker.torch.loop.script_loop import ScriptLoop
from pscluster.worker.torch.state.buffers import has_observers
from pscluster.worker.torch.state.exports import Exports
from pscluster.worker.torch.state.files import spec_of, storable
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.state.variables import script_frames

if TYPE_CHECKING:
    from pscluster.worker.torch.tables import ModelTables

log = logging.getLogger(__name__)

MAX_OVERFLOWS_IN_A_ROW = 60
"""So many steps in a row may overflow under a scaler. That halves any scale in use down to nothing."""


def _weight(value: Any) -> float:
    weight = float(value)
    if not 0 <= weight < 1e20:
        raise InputError(f"a weight must be a finite number, and at least 0, not {weight}")
    return weight


class Job:
    """Equivalent to one process that runs the same loops on whole batches. Made by `join`.

    Its names with an underscore are kept from scripts. The frameworks' `Driver` uses some of them.
    """

    def __init__(
        self, participant: Participant, model: nn.Module, *, overlap: bool | None, export: str
    ) -> None:
        if export not in ("all", "trained"):
            raise InputError(f"export must be 'all' or 'trained', not {export!r}")
        self._participant, self._overlap, self._export = participant, overlap, export
        self._tables: ModelTables | None = None
        if isinstance(model, nn.Module) and (modules := tables_in(model)):
            from pscluster.worker.torch import tables  # Here, since its kernels take time to load.

            self._tables = tables.ModelTables(modules, participant)
        self._training = Training(participant, model, self._tables)
        self._exports = Exports(self._training, only_trained=export == "trained")
        self._joined: list[Any] = []
        """The schedulers and scalers of all phases, which are not to be taken for the script's own state."""
        self._maker: LoopMaker | None = None
        self._loop: ScriptLoop | None = None
        self._batches: Callable[[], ScriptBatches | None] = lambda: None
        self._asks_for_state = self._is_new_phase = False
        self._evaluations: tuple[object, Counter[str]] = None, Counter()

    @property
    def steps_done(self) -> int:
        """The number of batches behind the model's present values. It falls if the job goes back."""
        return self._loop.progress.batches_done if self._loop else 0

    @property
    def epoch(self) -> int:
        """The number of whole passes over the data behind the model's present values."""
        return self._loop.progress.epoch if self._loop else 0

    @property
    def is_chief(self) -> bool:
        """True on the worker that has been there longest, which in sync mode sees every step."""
        return self._participant.is_chief

    @property
    def caught_up(self) -> bool:
        """False while a worker that has joined or resumed passes through the loops that lie in the past."""
        return not self._participant.is_catching_up

    @property
    def state(self) -> dict[str, Any]:
        """Plain values, such as a best score, that checkpoints and joining workers get."""
        self._require_state("job.state")
        return self._training.script.values

    def batches(
        self,
        dataset: Any,
        *,
        batch: int | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        micro_batch: int | None = None,
        pieces: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        batched: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        """This worker's part of each batch of a DataLoader, a Dataset or a stream. It may be called again.

        The job's `train` keys win over the arguments of the same name. A `batched` stream gives whole
        batches, and any other gives samples. `options` are a DataLoader's.
        """
        settings = {"batch": batch, "steps": steps, "epochs": epochs, "micro_batch": micro_batch}
        settings |= {"pieces": pieces, "seed": seed, "shuffle": shuffle}
        return self._open_loop(dataset, settings, options, Grouping(), drop_last=drop_last, batched=batched)

    def _open_loop(
        self,
        dataset: Any,
        settings: dict[str, Any],
        options: dict[str, Any],
        grouping: Grouping,
        **kinds: bool,
    ) -> ScriptBatches:
        participant, training = self._participant, self._training
        catching_up.release()
        if earlier := self._batches():
            earlier.finish()
        if self._loop:
            self._require_state("a second loop over job.batches()", ", or give the first one epochs=")
        self._maker = maker = self._maker or LoopMaker(participant)
        if self._needs_whole_batches(settings):
            settings["pieces"] = 1
        data, reader = maker.make(dataset, settings, options, grouping, **kinds)
        state = training.state
        training.script.discover([*self._joined, dataset], is_first=self._loop is None)
        training.check_schedulers()
        if self._loop is None:
            model = self._declare(data)
            arguments = participant, training, model, (data, reader), maker.draws, self._tables
            self._loop = ScriptLoop(*arguments, exports=self._exports, overlap=self._overlap)
        elif (data.train.pieces or 0) != participant.model.pieces:
            raise InputError("give every loop over job.batches() the same pieces")
        elif self._is_new_phase:
            state.begin()
        self._is_new_phase = False
        batches = ScriptBatches(self._loop.passes(data, reader), participant, self._loop.leave)
        self._batches = weakref.ref(batches)
        return batches

    def weigh(self, weight: Any) -> None:
        """Gives `step`'s weight ahead of `backward()`, so that gradients can leave while that runs."""
        if not (self._loop and self._loop.in_pass):
            raise _outside_loop("weigh")
        self._loop.learner.weighing.give(_weight(weight))

    def step(
        self,
        loss: Any = None,
        *,
        weight: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        closure: Callable[[], Any] | None = None,
    ) -> bool:
        """In place of `optimizer.step()`, `scheduler.step()`, the scaler's steps and `zero_grad()`.

        `.grad` must be of a mean loss: over the batch's samples, or over `weight` things such as tokens.
        Returns False after a micro-batch, and after a step that will be done again. With `optimizer`, only
        that one steps, and another may then take its turn on the same batch. `closure` is passed to an
        optimiser that this worker runs on its own, such as L-BFGS.
        """
        return self._step(loss, weight, Update(closure, optimizer))

    def _step(self, loss: Any, weight: Any, update: Update) -> bool:
        training, closure, optimizer = self._training, update.closure, update.only
        if optimizer is not None:
            if not any(optimizer is own for own in training.state.optimizer.inners):
                raise InputError(
                    "job.step() was given an optimiser that join() was not; pass join() a list of all"
                )
            if not training.on_workers:
                raise InputError("optimisers take turns only in sync mode, with cluster.update: workers")
        if not (self._loop and self._loop.may_step(update)):
            raise _outside_loop("step")
        if closure and training.state.optimizer is training.served:
            raise InputError("the servers' optimisers take no closure; remove it")
        if closure and not self._loop.learner.is_only_pass:
            raise InputError(
                "a closure would compute on one micro-batch alone; remove micro_batch and pieces"
            )
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise InputError(f"loss= takes one number, not a tensor of shape {list(loss.shape)}")
        return self._loop.step(loss, None if weight is None else _weight(weight), update)

    def evaluate(
        self,
        dataset: Any,
        function: Callable[[Any], Mapping[str, Any]],
        *,
        batch: int | None = None,
        **options: Any,
    ) -> dict[str, float]:
        """Returns the means of what `function` gives for each batch, with the model in eval mode.

        The workers share the batches, and all get the same figures. One called `weight` says what a batch's
        others are the means over, if not its samples. `options` are a DataLoader's.
        """
        loop, session = self._loop, self._participant.session
        figures = loop.progress.recorded_figures() if loop else None
        if figures is None:
            evaluation = Evaluation(dataset, function, batch, options)
            has_same_model = loop and self.caught_up and self._participant.sync.kind.shares_steps
            shared = session if has_same_model and self._participant.has_peers else None
            assert shared is None or isinstance(shared, Session)
            if shared:
                shared.begin("evaluating")
            figures = evaluation.run(self._training.model, shared, self._evaluation_key(evaluation.size))
            if loop:
                loop.resume()
        if loop:
            loop.progress.note_figures(figures)
        return dict(figures)

    def log(self, **figures: Any) -> None:
        """Records numbers about the model as it is now. Several workers' values for a step are averaged."""
        self._participant.log(figures)

    def save(self, path: str | os.PathLike[str], module: nn.Module | None = None) -> None:
        """Has the chief write the `state_dict` of the model, or of `module`, as a safetensors file.

        It is written whole or not at all. Embedding tables go to the folder of the same name, with `.tables`
        in place of any `.safetensors`.
        """
        if module is not None and not isinstance(module, nn.Module):
            raise InputError(f"job.save takes a torch.nn.Module second, not a {type(module).__name__}")
        if not (self._loop and self.caught_up):
            return
        target, module = Path(path), self._training.model if module is None else module
        if not self.is_chief:
            if self._participant.sync.kind.shares_steps and not self._tables:
                self._exports.remember(target, module)
            return
        self._loop.learner.site.check_finite()
        if self._tables and module is self._training.model:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._tables.save(target.with_name(f"{target.name.removesuffix('.safetensors')}.tables"))
        self._exports.write(target, module)

    def begin_phase(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        scaler: torch.amp.GradScaler | None,
        clip_norm: float | None,
        state: Mapping[str, Any] | None,
        averaged: Collection[str],
    ) -> None:
        """Takes the arguments of `join`, which calls it again when a script takes another optimiser."""
        training = self._training
        catching_up.release()
        if clip_norm is not None and not 0 < clip_norm < math.inf:
            raise InputError(f"clip_norm must be a number above 0, or None, not {clip_norm}")
        if self._loop and not training.on_workers:
            raise InputError(
                "this script has joined the job already, and the servers keep one optimiser to the end; "
                "a second join() needs sync mode with cluster.update: workers"
            )
        if earlier := self._batches():
            earlier.finish()
        if state is not None:
            self._require_state("state=")
            training.script.give(state)
        on_plateau = [
            own for own in schedulers if isinstance(own, torch.optim.lr_scheduler.ReduceLROnPlateau)
        ]
        if on_plateau:  # The script steps it, with a figure.
            self._require_state("ReduceLROnPlateau")
            training.script.give(
                {f"ReduceLROnPlateau {number}": own for number, own in enumerate(on_plateau)}
            )
        training.begin_phase(
            optimizers, [own for own in schedulers if own not in on_plateau], scaler, clip_norm, averaged
        )
        self._joined += [*schedulers, scaler]
        self._is_new_phase = True

    def can_go_on_with(
        self, participant: Participant, model: nn.Module, *, overlap: bool | None, export: str
    ) -> bool:
        """Whether a further `join` begins a phase of this job. Raises InputError if it must, and cannot."""
        same = isinstance(model, nn.Module) and [*map(id, model.parameters())] == [
            *map(id, self._training.model.parameters())
        ]
        same = same and (overlap, export) == (self._overlap, self._export)
        if participant is self._participant and self._loop and not same:
            raise InputError(
                "a job trains one model, so a second join() must get the same module, overlap and export; "
                "build all its parts first, as in an nn.ModuleDict, and give each phase's optimiser its own"
            )
        if participant is self._participant:
            return self._loop is not None
        offline = not (participant.spec or self._participant.spec)
        return offline and same and self._training.on_workers and self._participant.has_left_loop

    def _needs_whole_batches(self, settings: dict[str, Any]) -> bool:
        """Whether a split would change the model, and neither the script nor the job has asked for one."""
        participant = self._participant
        train = participant.train(micro_batch=settings["micro_batch"], pieces=settings["pieces"])
        splits = participant.has_peers and participant.sync.kind.shares_steps
        if not splits or train.pieces or train.micro_batch or not has_observers(self._training.model):
            return False
        if self._loop is None and self.is_chief:
            log.warning(
                "the model's quantisation needs whole batches, so one worker computes each. For speed, and "
                "ranges that are of a part, pass job.batches(..., pieces=) with the number of workers"
            )
        return True

    def _require_state(self, what: str, otherwise: str = "") -> None:
        """Notes that the script needs state on the workers. Raises InputError if this job can have none."""
        participant = self._participant
        if not participant.sync.kind.shares_steps:
            raise InputError(
                f"{what} needs workers that take every step together; set sync.mode to sync{otherwise}"
            )
        if self._loop and not participant.model.worker_state:
            raise InputError(
                f"for {what} with an optimiser on the servers, pass join(..., state={{}}){otherwise}"
            )
        self._asks_for_state = True

    def _evaluation_key(self, size: int) -> str:
        """Returns what is the same on all workers that make this call: the script's place, and its lines."""
        loop = self._loop
        # A worker that has taken another's state finds the loop exhausted where that one broke off.
        place = loop and (len(loop.progress.past), self.steps_done, bool(loop.progress.left), loop.in_pass)
        moment = place, loop and loop.passes_begun
        if moment != self._evaluations[0]:
            self._evaluations = moment, Counter()
        call = f"{[frame.f_lineno for frame in script_frames()]} {size}"
        self._evaluations[1][call] += 1
        return f"{place} {call} {self._evaluations[1][call]}"

    def _declare(self, data: DataLoop) -> Model:
        training, tables, train, participant = self._training, self._tables, data.train, self._participant
        training.declare(in_pieces=bool(train.pieces))
        state, on_workers = training.state, training.on_workers
        is_dataset = isinstance(data, DatasetLoop)
        wants_state = self._asks_for_state or training.script.things or not is_dataset
        contents = (spec_of(own.name, storable(own.tensor)) for own in training.layout.tensors)
        return Model(
            training.layout.specs,
            MEAN if on_workers else state.optimizer.rule.name,
            participant.limit(data.length, data.per_epoch, 0, 0),
            train.batch,
            data.samples,
            train.seed,
            None if on_workers else state.clip_norm,
            setup=training.describe() + (tables.begin() if tables else ""),
            max_skipped=MAX_OVERFLOWS_IN_A_ROW if state.scaler else MAX_SKIPPED_IN_A_ROW,
            tables=tables.specs if tables else (),
            shuffle=train.shuffle,
            last_batch="dropped" if isinstance(data, DatasetLoop) and data.drops_last else "short",
            subset=data.subset,
            worker_state=on_workers or bool(wants_state and participant.sync.kind.shares_steps),
            contents=tuple(contents) if on_workers else (),
            frozen=training.frozen.specs,
            stores_frozen=self._export == "all",
            pieces=train.pieces or 0,
        )


def _outside_loop(method: str) -> InputError:
    return InputError(f"job.{method}() belongs inside the loop over job.batches(), once for each batch")
