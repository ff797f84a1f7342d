"""Keeps the user's model equal to the servers' version: each tensor is copied in as it arrives."""

import functools
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pscluster.common.codec.gpu import GpuCodec
from pscluster.common.codec.registry import CODECS
from pscluster.common.errors import InputError
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats
from pscluster.common.protocol.messages import Form
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Stamp
from pscluster.common.spec.sync import SyncSpec
from pscluster.worker.runtime.buffers import HostMemory
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.torch.checks.agreement import Agreement
from pscluster.worker.torch.state.buffers import Buffers
from pscluster.worker.torch.state.layout import ModelLayout, copy_all
from pscluster.worker.torch.state.loop_state import LoopState
from pscluster.worker.torch.state.measures import norms
from pscluster.worker.torch.update.codec_gpu import LANDING_CHUNKS, PackedMean, TorchGpu
from pscluster.worker.torch.update.landing import Landing
from pscluster.worker.torch.update.streams import Lane, Pins
from pscluster.worker.torch.update.transfer import Transfer, copy_by_kind

log = logging.getLogger(__name__)


class Pushed(NamedTuple):
    """What this worker knows of the version that its push leads to."""

    stamp: Stamp
    frozen: Collection[int]
    state: bytes
    compares_buffers: bool
    """Whether this worker's passes count for the buffers, so that the version's must agree with its own."""


def _open_gpu(device: torch.device) -> TorchGpu | None:
    try:
        return TorchGpu(device) if device.type == "cuda" else None
    except OSError as error:
        log.warning("cannot build the codec for this GPU (%s), so the CPU will pack the gradients", error)
        return None


class Receiver:
    """The session's `Mirror` for a PyTorch model: it pins the host's buffers, and owns the way to the device.

    By itself it never touches the model, which suits a mean that is applied only once all of it is there.
    """

    memory: HostMemory
    """`attach` sets this, once the job has servers. A lone worker needs none of their memory."""

    def __init__(self, device: torch.device, sync: SyncSpec) -> None:
        self.mode = sync.kind
        self._lane, self._pins = Lane(device), Pins(device)
        self.transfer: Transfer | None = None
        self.codec: GpuCodec | None = None
        self.flat_gradient = torch.empty(0)
        """With a codec on a GPU, the room there for the gradient, and then for its mean."""
        self._open_gpu = functools.cache(functools.partial(_open_gpu, device))
        if CODECS[sync.codec].packs or sync.is_auto:
            self._open_gpu()  # It compiles now, while nobody waits.
        self._pushed: Pushed | None = None
        self.landing: Landing | None = None
        self.packed_mean: PackedMean | None = None

    def open_landing(self, stamp: Stamp) -> None:
        is_packed = self.codec and self.memory.payloads.packs_reply(stamp.step)
        if self.transfer and self.transfer.undocked and not is_packed:
            self.landing = Landing(stamp, self.memory.payloads.plan, self.transfer, self._lane)

    def close_landing(self, stamp: Stamp) -> set[int]:
        landing, self.landing = self.landing, None
        return landing.close(stamp) if landing else set()

    def expect(self, pushed: Pushed) -> None:
        self._pushed = pushed

    def release(self) -> None:
        self._lane.follow_compute()  # A mean is copied in on the computing stream.
        self._lane.drain()
        self._pins.release()

    def attach(self, memory: HostMemory) -> None:
        self.memory = memory
        for array in memory.crossing:
            self._pins.pin(array)
        if memory.payloads.codec is not (self.codec.packing if self.codec else None):
            self._change_codec(memory.payloads)

    def _change_codec(self, payloads: Payloads) -> None:
        """Lets go of the last codec's memory on the GPU, and makes room for the new one."""
        self.codec = self.packed_mean = None
        self.flat_gradient = torch.empty(0)
        is_on_gpu = len(self.memory.changes) and not MODES[payloads.model.sync.mode].overlaps
        if not (payloads.codec and is_on_gpu and (gpu := self._open_gpu())):
            return
        self.codec = GpuCodec(gpu, payloads.codec, repeats=payloads.averages_steps)
        self.flat_gradient = gpu.zeros(payloads.plan.size)
        self._lane.follow_compute()
        if payloads.averages_steps:
            self.packed_mean = PackedMean(self.codec, self.memory.changes, self._lane)
            self.memory.leave_gradient_packed()

    def use(self, layout: ModelLayout) -> None:
        first = layout.buffers.start if self.memory.payloads.plan.is_tail else 0
        self.transfer = Transfer(layout, may_be_roomy=False, first=first)

    @property
    def lands_early(self) -> bool:
        """Whether a version may arrive while backward still runs."""
        return self.transfer is not None and self.transfer.roomy

    def arrived(self, stamp: Stamp, chunks: Sequence[int], weights: Floats, form: Form) -> None:
        if self.landing:
            self.landing.arrived(stamp, chunks, weights)
        if self.packed_mean:
            self.packed_mean.arrived(stamp, chunks, form)

    def land(self) -> None:
        """Begins to copy the chunks that have arrived."""
        if self.landing:
            self.landing.land()
        if self.packed_mean:
            self.packed_mean.land()

    def settle(self, turn: Turn, buffers: Buffers, agreement: Agreement) -> None:
        """Completes the turn's version in the model. Raises InputError if workers pushed different states."""

    def audit(self, turn: Turn, session: Session) -> None:
        """Raises InputError if the script has changed a parameter, which the next version would undo."""


class Puller(Receiver):
    """Copies each version of the weights into the model. With a codec on a GPU, it is unpacked there."""

    # `attach` sets this; and, with a codec on a GPU, a flat copy of the version there.
    _plan: Plan
    _flat: Tensor
    _flat_views: list[Tensor]

    def __init__(self, layout: ModelLayout, state: LoopState, sync: SyncSpec) -> None:
        super().__init__(layout.device, sync)
        self._layout, self._state = layout, state
        self._keeps_parameters = sync.outer == "elastic"
        """In elastic averaging a worker has weights of its own, which arrivals must leave alone."""
        self._may_be_roomy = False
        self._edits: list[int] = []
        """PyTorch's count of in-place edits for each parameter, when the version was complete."""
        self._norms = torch.empty(0)
        self._skipped: set[int] | None = None
        # The rest is about the version that is arriving.
        self._arriving: Stamp | None = None
        self._weights: Floats = np.empty(0, np.float32)
        self._form: Form = "whole"
        self._waiting: list[int] = []
        """The chunks that have come, and are not being copied to the device yet."""
        self._lacking: list[int] = []
        """For each tensor, how many of its chunks have not come."""
        self._due: set[int] = set()
        """The tensors that must be copied into the model once they are whole."""
        self._left: set[int] = set()
        """The parameters that this version leaves alone."""

    def release(self) -> None:
        self._waiting = []
        super().release()

    def attach(self, memory: HostMemory) -> None:
        super().attach(memory)
        self._plan, may_be_roomy = memory.payloads.plan, self.mode.is_lockstep and not memory.payloads.codec
        if self.transfer is None or may_be_roomy != self._may_be_roomy:
            self.transfer, self._may_be_roomy = (
                Transfer(self._layout, may_be_roomy=may_be_roomy),
                may_be_roomy,
            )
        if not self.mode.has_periods:
            self._state.optimizer.reset()

    def _change_codec(self, payloads: Payloads) -> None:
        """A view's first version comes whole, so the new flat copy gets all of it."""
        super()._change_codec(payloads)
        self._flat = torch.zeros_like(self.flat_gradient)
        self._flat_views = self._layout.views(self._flat) if self.codec else []

    def arrived(self, stamp: Stamp, chunks: Sequence[int], weights: Floats, form: Form) -> None:
        """Copies wait until there are enough of them: each call to CUDA costs as much as a few megabytes."""
        layout = self._layout
        if stamp != self._arriving:
            self._arriving, self._waiting = stamp, []
            self._lacking = [len(chunks) for chunks in self._plan.chunks_of]
            # A script's own steps or passes may have changed the rest, whatever the servers did.
            self._due = set(range(0 if self.mode.has_periods else layout.buffers.start, layout.exact.start))
            if self._pushed and self._pushed.stamp != stamp:
                self._pushed = None
            self._left = set(
                layout.optimized if self._keeps_parameters else self._pushed.frozen if self._pushed else ()
            )
            if not (self._pushed and self.lands_early):
                self._lane.follow_compute()
        if self._waiting and form != self._form:
            self.land()
        self._waiting += chunks
        self._weights, self._form = weights, form
        if len(self._waiting) >= (LANDING_CHUNKS if layout.device.type == "cuda" else 1):
            self.land()

    def land(self) -> None:
        chunks, self._waiting = sorted(self._waiting), []
        if not chunks:
            return
        layout, left, weights, form = self._layout, self._left, self._weights, self._form
        if self.transfer and self.transfer.roomy:
            segments = self._plan.segments
            wanted = [c for c in chunks if not left or any(part.tensor not in left for part in segments[c])]
            with self._lane.copying():
                return self.transfer.land(self._plan.spans(wanted), weights)
        whole = []
        for index, *_ in (segment for chunk in chunks for segment in self._plan.segments[chunk]):
            self._lacking[index] -= 1
            if form != "unchanged" and index < layout.exact.start:
                self._due.add(index)
            if not self._lacking[index] and index in self._due and index not in left:
                whole.append(index)
        with self._lane.copying():
            if self.codec and form == "packed":
                self.codec.receive(chunks, self.memory.changes)
                self.codec.advance(chunks, self._flat)
            elif self.codec and form == "whole":
                for span in self._plan.spans(chunks):
                    self._flat[span].copy_(torch.from_numpy(weights[span]), non_blocking=True)
            if self.codec:
                copy_by_kind(layout.live(whole), [self._flat_views[index] for index in whole])
            elif self.transfer:
                self.transfer.from_host(dict(zip(whole, layout.live(whole), strict=True)), weights)

    def version(self, turn: Turn) -> list[Tensor]:
        """The turn's tensors, on the GPU if they are there."""
        assert self.transfer is not None
        return self._flat_views if self.codec else self.transfer.views(turn.weights)

    def load_parameters(self, turn: Turn) -> None:
        trained, views = self._layout.optimized, self.version(turn)
        copy_all(self._layout.live(trained), [views[index] for index in trained])

    def settle(self, turn: Turn, buffers: Buffers, agreement: Agreement) -> None:
        layout, pushed, self._pushed = self._layout, self._pushed, None
        self.land()
        self._lane.precede_compute()
        if self.transfer and self.transfer.roomy:
            self.transfer.unload_all(self._left)
            self._lane.follow_compute()
        elif self.transfer:
            self.transfer.unload()
        exact, state = turn.weights[layout.exact_span], layout.read_state(turn.weights)
        if not self.mode.is_lockstep:
            pushed = None
            self._follow_loosely(turn, state)
        elif pushed is None:
            self._state.load(state, turn.step)
        else:
            agreement.check(turn, self._state.check_agrees(pushed.state, state, turn.step - 1))
            if pushed.compares_buffers:  # A codec's error would pass for a difference between the workers.
                buffers.check_agree(turn.gradient, turn.weights, floats=not self.memory.payloads.codec)
        if pushed is None or not np.array_equal(exact, layout.staged):
            layout.load_exact(turn.weights)
        self._edits = [param._version for param in layout.params]
        self._norms = self._norms if self.mode.has_periods else norms(layout.params)

    def _follow_loosely(self, turn: Turn, state: bytes) -> None:
        """Outside sync mode each worker has a scheduler and a scaler of its own, once it has started."""
        if self._skipped is None or self._state.steps > turn.step:
            self._state.load(state, turn.step)
        self._state.advance_to(turn.step)
        if (
            self.mode.hands_out_batches
            and self._skipped is not None
            and set(turn.view.skipped) - self._skipped
        ):
            self._state.update_scaler(overflow=True)  # Nobody knows who will get that batch again.
        self._skipped = set(turn.view.skipped)

    def audit(self, turn: Turn, session: Session) -> None:
        """PyTorch counts no edits through `.data`, so each parameter's norm is compared in every step too."""
        params, views = self._layout.params, self.version(turn)
        moved = (norms(params) != self._norms).tolist()
        suspects = [i for i, edits in enumerate(self._edits) if moved[i] or params[i]._version != edits]
        # The verdicts are read together, so the host waits for the device once.
        verdicts = [(params[i] != views[i].to(params[i], non_blocking=True)).any() for i in suspects]
        edited = np.array(suspects)[torch.stack(verdicts).cpu().numpy()] if suspects else []
        if len(edited) and not session.superseded(turn):
            raise undone_edit(self._layout.specs[edited[0]].name)


def undone_edit(name: str) -> InputError:
    return InputError(
        f"{name} was changed outside job.step(), and the servers would undo that. Let the workers run the "
        "optimiser, in sync mode with cluster.update: workers; or load weights before the loop, "
        "and constrain a parameter with torch.nn.utils.parametrize"
    )
