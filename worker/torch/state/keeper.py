"""A worker's own part of each version: how it is copied for others, and how it is loaded."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from pscluster.common.errors import Ended, InputError, JobFailed
from pscluster.common.model.tensors import LOOP_STATE, MEAN, Floats
from pscluster.common.optim.rules import RULES
from pscluster.common.stored.checkpoint_format import (
    MANIFEST,
    SCRIPT_STATE,
    STATE,
    WEIGHTS,
    Manifest,
    StoredTensor,
    Summary,
)
from pscluster.common.stored.decoding import decode_json
from pscluster.worker.runtime.own_state import Snapshot
from pscluster.worker.torch.state.files import (
    DTYPES,
    TensorBytes,
    digests,
    read_tensors,
    tensor_text,
    text_tensor,
)
from pscluster.worker.torch.state.frozen import load_parts, named_parts
from pscluster.worker.torch.state.marks import Mark
from pscluster.worker.torch.state.optimizer import updates_of
from pscluster.worker.torch.state.optimizer_state import export_states, import_states, other_optimizer
from pscluster.worker.torch.state.plain import from_plain, to_plain
from pscluster.worker.torch.state.training import Training

_VALUES = "pscluster.values"


class Capture(NamedTuple):
    """A worker's state, in the parts that a checkpoint has. Where servers update, only the last two count."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    loop: bytes
    script: dict[str, Tensor]
    values: dict[str, Any]

    @classmethod
    def read(cls, files: Mapping[str, bytearray]) -> "Capture":
        weights, optimizer, script = (
            read_tensors(name, files.get(name, bytearray())) for name in (WEIGHTS, STATE, SCRIPT_STATE)
        )
        try:
            loop = tensor_text(optimizer.pop(LOOP_STATE)) if LOOP_STATE in optimizer else b""
            values = msgspec.convert(json.loads(tensor_text(script.pop(_VALUES))), dict) if script else {}
            manifest = decode_json(files[MANIFEST], Manifest) if MANIFEST in files else None
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            names = ", ".join(files)
            raise JobFailed(f"the state that this worker was sent ({names}) is damaged: {error!r}") from None
        if manifest:
            values["served"] = (
                manifest.step,
                manifest.rule,
                {own.name: own.updates for own in manifest.tensors},
            )
        return cls(weights, optimizer, loop, script, values)


def copies(tensors: Mapping[str, Tensor], device: Any = None) -> dict[str, Tensor]:
    """Tensors that share their memory, as tied ones do, are copied once."""
    made: dict[object, Tensor] = {}
    keys = {name: (own.data_ptr(), own.shape, own.stride(), own.dtype) for name, own in tensors.items()}
    for name, own in tensors.items():
        if keys[name] not in made:
            made[keys[name]] = own.to(device or own.device, copy=True)
    return {name: made[key] for name, key in keys.items()}


class Keeper:
    """Captures and restores the state. The session asks it for snapshots, and `ScriptLoop` does the rest.

    A version's state is the one that the script has when it asks for the version's batch, or when its loop
    ends there. A worker that loads the state does so at the same place in the script.
    """

    def __init__(
        self, training: Training, place: Callable[[dict[str, Tensor]], tuple[Any, bool]], *, may_lag: bool
    ) -> None:
        """`place` gives the script's place in its loops, and whether that is beyond the planned steps.

        Where a worker `may_lag`, it reads the script's part alone, so that has the schedulers too.
        """
        self._training, self._place, self._may_lag = training, place, may_lag
        self.mark: Mark | None = None
        """What the script may have changed in its loop's body since the version's state was that."""
        self._kept: Capture | None = None
        """The version's state, while the script's own is another: after a loop, or between two turns."""
        self._has_turns = False
        self._numbers: dict[str, Any] = {}
        """The running numbers before the first turn."""

    def begin_step(self) -> None:
        self.mark, self._kept, self._has_turns = Mark(self._training), None, False

    def keep_for_loop_end(self) -> None:
        """No update follows, so the optimiser's tensors need no copy."""
        self.begin_step()
        own = self._capture(look=True)
        self._kept = own._replace(weights=copies(own.weights, "cpu"), script=copies(own.script, "cpu"))

    def keep_for_turns(self) -> None:
        """Optimisers are about to take turns on one batch. If that is cut short, all of it is taken back."""
        own, self._has_turns = self._capture(look=False), True
        self._numbers = self.mark.numbers if self.mark else {}
        self._kept = own._replace(
            weights=copies(own.weights), optimizer=copies(own.optimizer), script=copies(own.script)
        )

    def forget(self) -> None:
        """The script has finished its batch, so its present state is the version's."""
        self.mark, self._kept, self._has_turns = None, None, False

    def take_back(self) -> None:
        """Undoes what the script has done with a batch that must be done again."""
        self._training.buffers.restore()
        if self._kept and self._has_turns:
            self.restore(self._kept, own=True)
            self._training.script.numbers.write(self._numbers)
        elif self.mark:
            self.mark.restore()
        self._kept, self._has_turns = None, False

    def snapshot(self, *, with_state: bool, agreed: Floats | None = None) -> Snapshot:
        training, own = self._training, self._kept or self._capture(look=True)
        if agreed is not None:
            own = own._replace(weights=own.weights | self._named(agreed))
        if self._has_turns:  # The copy for turns is made for every batch, so it leaves these out.
            tensors = dict(own.script)
            objects = own.values["objects"] | training.script.export(tensors, only=training.script.settled())
            own = own._replace(script=tensors, values=own.values | {"objects": objects})
        script = copies(own.script, "cpu")
        place, open_ended = self._place(script)
        loop_text = {"loop": own.loop.decode()} if own.loop and self._may_lag else {}
        script[_VALUES] = text_tensor(json.dumps(own.values | loop_text | {"place": place}).encode())
        files = {SCRIPT_STATE: script} if with_state or not training.on_workers else {}
        summary = Summary([], MEAN, open_ended)
        if training.on_workers:
            files[WEIGHTS] = copies(own.weights, "cpu")
            loop = text_tensor(own.loop.ljust(training.state.room, b"\0"))
            if with_state:
                files[STATE] = copies(own.optimizer, "cpu") | {LOOP_STATE: loop}
            summary = self._summary(
                files[WEIGHTS], len(loop), own.values["optimizers"][0], own.optimizer, open_ended
            )
        return Snapshot({name: TensorBytes(own) for name, own in files.items()}, msgspec.json.encode(summary))

    def _named(self, flat: Floats) -> dict[str, Tensor]:
        """Returns the float tensors of a flat vector under all their names, and in the model's types."""
        layout, named = self._training.layout, dict[str, Tensor]()
        for own, values in zip(layout.tensors, layout.views(flat), strict=False):
            typed = torch.view_as_complex(values) if own.tensor.is_complex() else values
            named |= dict.fromkeys((own.name, *own.aliases), typed.to(own.tensor.dtype))
        return named

    def _summary(
        self,
        weights: dict[str, Tensor],
        loop_bytes: int,
        first: Any,
        tensors: dict[str, Tensor],
        open_ended: bool,
    ) -> Summary:
        """Describes the files as the servers would, so that they can go on from them."""
        training, served = self._training, self._training.served
        optimized, counts = {name for group in first["groups"] for name in group}, {}
        for name, state in first["state"].items() if served else ():
            counts[name] = updates_of(
                state | from_plain({"step": state["step"]} if "step" in state else {}, tensors)
            )
        kinds = {spec.name: spec.kind for spec in training.layout.specs}
        aliases = {name for own in training.tensors for name in own.aliases}
        stored = [
            StoredTensor(
                name,
                tuple(own.shape),
                counts.get(name, 0),
                "param" if name in optimized else "bytes" if kinds.get(name) == "bytes" else "buffer",
                DTYPES[own.dtype],
            )
            for name, own in weights.items()
            if name not in aliases
        ]
        stored.append(StoredTensor(LOOP_STATE, (loop_bytes,), 0, "bytes", "U8"))
        trained = (name for name in weights if kinds.get(name) == "param")
        not_finite = next((name for name in trained if not weights[name].isfinite().all()), "")
        return Summary(stored, served.rule.name if served else MEAN, open_ended, not_finite)

    def _capture(self, *, look: bool) -> Capture:
        """Returns the version's state, uncopied.

        With `look`, it finds the frozen tensors that have changed.
        """
        training, now = self._training, Mark(self._training) if self.mark else None
        if self.mark:
            self.mark.restore()
        try:
            script: dict[str, Tensor] = {}
            only = None if look else training.script.at_most(training.state_limit)
            values = {
                "job": to_plain(training.script.values, "job.state", script),
                "numbers": training.script.numbers.export(),
                "collected": training.script.collected.export(script, training.state_limit) if look else {},
                "objects": training.script.export(script, only=only),
            }
            if not training.on_workers:
                return Capture({}, {}, b"", script, values | {"loop": training.state.dump().decode()})
            weights = self._weights(look=look)
            optimizer: dict[str, Tensor] = {}
            names = {id(own.tensor): own.name for own in training.tensors}
            values["optimizers"] = export_states(training.state.optimizer.inners, names, optimizer)
            values["groups"] = to_plain(training.state.group_arrays(), "pscluster", script)
            return Capture(weights, optimizer, training.state.dump(for_servers=False), script, values)
        finally:
            if now:
                now.restore()

    def _weights(self, *, look: bool) -> dict[str, Tensor]:
        training = self._training
        travelling = {name for own in training.layout.tensors for name in (own.name, *own.aliases)}
        weights = {name: own for name, own in named_parts(training.model).items() if name in travelling}
        return weights | training.buffers.before_passes() | training.frozen.changed(look=look)

    def digest(self) -> str:
        if not self._training.on_workers:
            return ""
        weights = self._weights(look=True)
        named = list(zip(weights, digests(weights.values()), strict=True))
        return hashlib.sha256(repr(named).encode()).hexdigest()[:16]

    def restore(self, capture: Capture, *, own: bool = False, has_trained: bool = False) -> None:
        training, values, device = self._training, capture.values, self._training.layout.device
        objects = dict(values.get("objects", {}))
        replayed = {} if own else training.script.rescheduled(objects)
        for name, scheduler in replayed.items():  # It has been stepped again, as the script caught up.
            if from_plain(objects.pop(name)["values"]).get("last_epoch", ()) != getattr(
                scheduler, "last_epoch", None
            ):
                raise other_optimizer(f"the scheduler in its {name} was built with other options")
        rates = [(group, group["lr"]) for own in replayed.values() for group in own.optimizer.param_groups]
        if training.on_workers and capture.weights:  # A worker that only lags gets the script's part alone.
            if has_trained and training.frozen.changed().keys() - capture.weights.keys():
                raise Ended(1, "the job went back to a step at which some tensors were frozen", restart=True)
            load_parts(training.model, capture.weights)
            training.frozen.changed(look=not own)
            self._restore_optimizer(capture)
        elif "loop" in values:
            training.state.load(values["loop"].encode(), None)
        for group, rate in rates:
            group["lr"] = rate
        training.script.load(objects, capture.script, device)
        training.script.set_values(from_plain(values.get("job", {}), capture.script, device))
        training.script.collected.load(values.get("collected", {}), capture.script, device)
        training.script.numbers.adopt(values.get("numbers", {}))
        training.script.numbers.are_doubtful = False
        training.buffers.forget()
        self.mark = self._kept = None

    def _restore_optimizer(self, capture: Capture) -> None:
        training, step = self._training, None
        params = {own.name: own.tensor for own in training.tensors}
        if "optimizers" in capture.values:
            import_states(
                training.state.optimizer.inners, capture.values["optimizers"], params, capture.optimizer
            )
        else:
            step, rule, counts = capture.values["served"]
            served, rows = training.served, RULES[rule].state
            if served is None or served.rule.state != rows:
                raise other_optimizer(
                    f"its optimiser is {rule}, not "
                    f"{served.rule.name if served else training.state.optimizer.name}"
                )
            if len(json.loads(capture.loop)["param_groups"]) != len(served.groups) or len(
                json.loads(capture.loop)["requires_grad"]
            ) != len(served.params()):
                raise other_optimizer("its optimiser had other parameters, or had them in other groups")
            served.import_state(
                {
                    params[name]: (count, [capture.optimizer[f"{name}/{row}"] for row in rows])
                    for name, count in counts.items()
                    if all(f"{name}/{row}" in capture.optimizer for row in rows) and name in params
                }
            )
        arrays = training.state.group_arrays()
        with torch.no_grad():
            training.state.load(capture.loop, step)
            for name, own in from_plain(capture.values.get("groups", {}), capture.script).items():
                if name not in arrays or arrays[name].shape != own.shape:
                    raise InputError(
                        f"the optimiser has put a tensor into a parameter group since it was made ({name}), "
                        "which a worker that joins or resumes lacks; keep that in optimizer.state"
                    )
                arrays[name].copy_(own)
