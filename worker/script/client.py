"""Training with any framework, or none: register arrays, pull a step, push its gradient."""

import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Floats, Model, TensorSpec
from pscluster.common.optim.rules import choose_rule
from pscluster.common.protocol.messages import Use
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.common.spec.validate import suggest, validate
from pscluster.worker.runtime.flat_optimizer import HostArithmetic
from pscluster.worker.runtime.rounds.replica import FlatReplica
from pscluster.worker.runtime.rounds.rounds import Overlapping
from pscluster.worker.script.array_learner import ArrayLearner
from pscluster.worker.script.participant import participant
from pscluster.worker.training.loop import StepLoop

_DLPACK_CPU = (1, 3)
"""DLPack's device types for plain and for pinned host memory."""


def _view(name: str, array: Any) -> Any:
    """A NumPy or CuPy array over the same memory."""
    if isinstance(array, np.ndarray | np.generic) or not hasattr(array, "__dlpack_device__"):
        return np.asarray(array)
    if array.__dlpack_device__()[0] in _DLPACK_CPU:
        return np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)
    try:
        import cupy
    except ImportError:
        raise InputError(
            f"{name} is on a GPU, which takes CuPy: install pscluster[cuda12] or [cuda13]"
        ) from None
    return cupy.from_dlpack(array)


def _on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def _fill(name: str, array: Any, values: Floats) -> None:
    if not isinstance(array, np.ndarray):
        import cupy

        with array.device:
            array[...] = cupy.asarray(values)
            cupy.cuda.get_current_stream().synchronize()  # The caller may compute on another stream.
    elif array.flags.writeable:
        array[...] = values
    else:
        raise InputError(f"{name} cannot be written to; call pull(copy=False) and use step.params")


@dataclass(frozen=True)
class Step:
    """This worker's part of one step. Its arrays are on the host, and are valid until the next `push`."""

    number: int
    """The batch's number, from 0. After a failure, the same one may come again with other `indices`."""
    indices: npt.NDArray[np.int64]
    """The samples to compute the gradient of; never empty."""
    params: Mapping[str, Floats]
    """The parameters, read-only."""
    grads: Mapping[str, Floats]
    """Where the gradients travel from. Compute into these and push them, and nothing is copied."""


class Client:
    """Equivalent to one process that runs the same loop on whole batches with a `torch.optim` optimiser.

        client = pscluster.Client()
        client.register({"w": w}, samples=len(x), optimizer={"type": "adam"})
        while step := client.pull():
            client.push({"w": gradient(w, x[step.indices])})

    Under `ps-launch` it is one of the job's workers; under plain `python` it trains alone.
    """

    # `register` sets these.
    _layout: Layout
    _learner: ArrayLearner
    _loop: StepLoop

    def __init__(self) -> None:
        self._participant = participant()
        self._arrays: dict[str, Any] = {}
        self._step: Step | None = None
        self._named: dict[int, tuple[Floats, dict[str, Floats]]] = {}
        self.params: Mapping[str, Floats] = {}
        """The parameters as of the last `pull`, read-only; after the last step, the trained ones."""

    def register(
        self,
        params: Mapping[str, Any],
        *,
        samples: int,
        optimizer: Mapping[str, Any] | None = None,
        batch: int | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
    ) -> None:
        """Joins the job with float32 NumPy, CuPy or DLPack arrays. One worker's values become the first.

        `samples` is the length of the training set, and `optimizer` has the keys of a job's `optimizer`
        section. The other options apply unless the job's `train` section gives them.
        """
        arrays = {name: _view(name, array) for name, array in params.items()}
        for name, array in arrays.items():
            if not isinstance(name, str) or name == "__metadata__":
                raise InputError(f"{name!r} cannot be a parameter's name")
            if array.dtype != np.float32:
                raise InputError(f"{name} is {array.dtype}; parameters must be float32")
        if not arrays or samples < 1:
            raise InputError("register needs at least one parameter and one sample")
        try:
            spec = validate(OptimizerSpec, dict(optimizer or {}), ("optimizer",))
        except InputError as error:
            raise InputError(f"{'.'.join(map(str, error.key))}: {error}") from None
        rule = choose_rule(spec.type, spec.options())
        train = self._participant.train(batch=batch, steps=steps, epochs=epochs, seed=seed, shuffle=shuffle)
        if train.micro_batch:
            raise InputError("train.micro_batch does not apply to a Client; cut step.indices in the script")
        if train.pieces:
            raise InputError("train.pieces does not apply to a Client; cut step.indices in the script")
        if (job := self._participant.spec) and job.cluster.update == "workers":
            raise InputError(
                "cluster.update: workers needs a PyTorch script; a Client's optimiser runs on the servers"
            )
        tensors = tuple(TensorSpec(name, tuple(array.shape)) for name, array in arrays.items())
        steps, clip_norm = train.total_steps(samples), spec.clip_norm
        model = Model(
            *(tensors, rule.name, steps, train.batch, int(samples), train.seed, clip_norm),
            setup=spec.model_dump_json(exclude_none=True),
            shuffle=train.shuffle,
        )
        layout = Layout(tensors)
        initial = np.zeros(layout.size, np.float32)  # Kept, for a job that has to go back to its start.
        for target, (name, array) in zip(layout.split(initial), arrays.items(), strict=True):
            target[...] = _on_host(array)
            if not np.isfinite(target).all():
                raise InputError(f"{name} has values that are not finite; initialise it before register()")
        self._participant.declare(model)
        self._arrays, self._layout, self._learner = arrays, layout, ArrayLearner(self._participant, spec)
        declared = self._participant.model
        overlapping = Overlapping.of(self._participant.sync, lambda: FlatReplica(declared, HostArithmetic()))
        self._loop = self._participant.join(self._learner, lambda: initial, overlapping=overlapping)

    def pull(self, *, copy: bool = True) -> Step | None:
        """Waits for the next step, and returns None after the last.

        The registered arrays get the new values, unless `copy` is false; then use `step.params`.
        """
        if not self._arrays or self._step:
            raise InputError("call push() before the next pull()" if self._step else "call register() first")
        piece = self._loop.begin()
        if not self.params:
            self._decorrelate()
        self.params = self._views(self._learner.weights, writable=False)
        if piece:
            grads = self._views(self._learner.gradient, writable=True)
            self._step = Step(piece.batch, self._participant.indices(piece), self.params, grads)
        if copy:
            for name, array in self._arrays.items():
                _fill(name, array, self.params[name])
        return self._step

    def push(
        self, grads: Mapping[str, Any], *, weight: float | None = None, loss: float | None = None
    ) -> None:
        """Sends the gradient of the mean loss over `step.indices`. A parameter left out stays as it is.

        `weight` is what that mean was taken over, if not the samples: a number of tokens, say.
        """
        if (step := self._step) is None:
            raise InputError("push() needs a step; call pull() first")
        if weight is not None and not 0 <= weight < 1e30:
            raise InputError(f"a weight must be a finite number, and at least 0, not {weight}")
        for name, gradient in grads.items():
            if name not in step.grads:
                raise InputError(
                    f"{name!r} was not registered; {suggest(str(name), step.grads, 'parameters')}"
                )
            target = step.grads[name]
            if gradient is not target:
                gradient = _view(name, gradient)
                if gradient.shape != target.shape:
                    raise InputError(f"the gradient of {name} has shape {gradient.shape}, not {target.shape}")
                target[...] = _on_host(gradient)
        absent = [index for index, name in enumerate(step.grads) if name not in grads]
        for name in step.grads.keys() - grads.keys():
            step.grads[name][...] = 0
        self._step, weight = None, float(len(step.indices) if weight is None else weight)
        samples, loss = len(step.indices) if weight else 0, None if loss is None else float(loss)
        self._learner.note_gradient(samples, weight, loss, absent)
        self._loop.end()
        self._participant.session.clock.turn_to(Use.SCRIPT)

    @property
    def is_chief(self) -> bool:
        """True on exactly one worker, as of the last `pull`."""
        return self._participant.is_chief

    def log(self, **figures: Any) -> None:
        """Records numbers about the parameters of the last `pull`. Several workers' values are averaged."""
        self._participant.log(figures)

    def _decorrelate(self) -> None:
        """The script reads the samples itself, so workers with one seed would all augment theirs alike."""
        numpy_state: Any = np.random.get_state()
        if (key := self._participant.own_seed((random.getstate()[1][:4], numpy_state[1][:4]))) is not None:
            random.seed(key)
            np.random.seed(key >> 24)
            if torch := sys.modules.get("torch"):
                torch.manual_seed(key)

    def _views(self, flat: Floats, *, writable: bool) -> dict[str, Floats]:
        if id(flat) not in self._named:
            whole = flat.view()
            whole.flags.writeable = writable
            self._named[id(flat)] = flat, dict(zip(self._arrays, self._layout.split(whole), strict=True))
        return self._named[id(flat)][1]
