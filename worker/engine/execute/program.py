"""One kind of pass over one number of samples, bound to its arrays. A GPU replays it as CUDA graphs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.base.shapes import Array
from pscluster.worker.engine.execute.feed import Feed
from pscluster.worker.engine.execute.memory import MemoryPlan
from pscluster.worker.engine.graph.stages import Stage, is_learned
from pscluster.worker.engine.layers.base import Call

SEGMENT_BYTES = 4 << 20
"""Tensors of this size get a launch of their own, so that they cross the bus while the rest is computed."""


class Tail(Protocol):
    """Work that follows backward within the same graph."""

    fields: Sequence[tuple[str, type, tuple[int, ...]]]
    """What it needs from the host at each step."""

    def run(self, control: Mapping[str, Array], totals: Array) -> None: ...


class Op(NamedTuple):
    layer: str
    forward: bool
    run: Callable[[], None]
    tensors: Sequence[int] = ()
    """The tensors that it reads if it is of forward, or whose gradients it finishes if it is of backward."""


class OpGroup:
    """Operations of a program that are launched together, and on a GPU recorded as one graph.

    The program does not refer back to them, so its arrays are freed without a garbage collection.
    """

    def __init__(self, program: "Program", ops: Sequence[Op]) -> None:
        self.program, self.ops = program, ops
        self._replay: Callable[[], None] | None = None
        self.forward = all(op.forward for op in ops)
        """Whether it is all of forward. Then it has no lasting effect, except on the slots of buffers."""
        self.reads = [tensor for op in ops if op.forward for tensor in op.tensors]
        self.finishes = [tensor for op in ops if not op.forward for tensor in op.tensors]

    def run(self) -> None:
        """The first time they run as written, which loads their kernels, and are then recorded."""
        if self._replay:
            return self._replay()
        self.program.run(self.ops)
        self._replay = self.program.device.record(partial(self.program.run, self.ops))


class Binding(NamedTuple):
    """The arrays that a program uses and the memory plan does not hold."""

    feed: Feed
    params: Sequence[Array]
    grads: Sequence[Array]
    totals: Array
    tail: Tail | None


class Program:
    """The operations of one pass, which `Net` keeps and runs.

    Making one overwrites the block, and zeroes the gradients of frozen tensors for good.
    `control` takes, in this order: the samples' rows; a key and the first sample's place for each of
    `random`; a factor for each score's gradient; the weight of a buffer's new value; the tail's fields.
    """

    def __init__(self, device: Device, plan: MemoryPlan, block: Array, binding: Binding) -> None:
        self.device, self._plan, self._binding = device, plan, binding
        self.schedule = schedule = plan.schedule
        self._arrays = {key: buffer.within(block, plan.offsets[key]) for key, buffer in plan.buffers.items()}
        self._workspaces = [array for key, array in self._arrays.items() if key[0] == "workspace"]
        self.random = [name for name in schedule.loads if binding.feed.forms[name].random]
        self.random += [stage.layer.name for stage in schedule.stages if stage.layer.random]
        fields = [
            ("rows", np.int64, (plan.n,)),
            ("keys", np.uint64, (len(self.random) + 1, 2)),
            ("factors", np.float32, (len(schedule.scores) + 1,)),
            ("weight", np.float32, (1,)),
            *(binding.tail.fields if binding.tail else ()),
        ]
        self.control = device.control(np.dtype(fields, align=True))
        self.calls = [self._call(index, stage) for index, stage in enumerate(schedule.stages)]
        self.results = {name: self._arrays["y", value] for name, value in schedule.results.items()}
        with device.working(schedule.tf32, self._workspaces):
            for stage, call in zip(schedule.stages, self.calls, strict=True):
                stage.layer.prepare(call)
        for spec, grad in zip(schedule.tensors, binding.grads, strict=False):
            if spec.kind == "param" and not is_learned(spec):
                grad.fill(0)

    def ops(self) -> list[Op]:
        return [*self._forward(), *self._backward()]

    def run(self, ops: Sequence[Op]) -> None:
        with self.device.working(self.schedule.tf32, self._workspaces):
            for op in ops:
                with self.device.labelled(op.layer, op.forward):
                    op.run()

    def _key(self, name: str) -> Array:
        return self.control.fields["keys"][self.random.index(name) if name in self.random else -1]

    def _call(self, index: int, stage: Stage) -> Call:
        device, arrays, layer = self.device, self._arrays, stage.layer
        use, rooms = self.schedule.use(stage, self._plan.n), {}
        for name, room in layer.rooms(use).items():
            if room.span == "lasting":
                rooms[name] = device.xp.zeros(room.shape, room.dtype)
            elif ("room", index, name) in arrays:
                rooms[name] = arrays["room", index, name]
        inputs, output = [arrays["y", source] for source in stage.inputs], arrays["y", stage.output]
        dy = arrays.get(("dy", stage.output))
        if stage.scores:
            at = self.schedule.scores.index(layer)  # type: ignore[arg-type]
            dy = self.control.fields["factors"][at : at + 1]
        dx = [
            arrays.get(("dx", index, slot), arrays["dy", source]) if wanted else None
            for slot, (source, wanted) in enumerate(zip(stage.inputs, stage.wants, strict=True))
        ]
        slots = range(len(stage.tensors))
        params = [_tensor_of(self._binding.params, stage, slot) for slot in slots]
        grads = [self._grad(index, stage, slot, "param") for slot in slots] if stage.learns else []
        return Call(device, use, inputs, params, output, rooms, self._key(layer.name), dy, dx, grads)

    def _grad(self, index: int, stage: Stage, slot: int, kind: str) -> Array:
        if self.schedule.tensors[stage.tensors[slot]].kind != kind:
            return None
        return self._arrays.get(("grad", index, slot), _tensor_of(self._binding.grads, stage, slot))

    def _forward(self) -> Iterator[Op]:
        feed, rows = self._binding.feed, self.control.fields["rows"]

        def load(name: str) -> None:
            if name == self.schedule.loads[0]:
                self.control.fetch()
            out = self._arrays["y", name]
            self.device.load_input(feed.forms[name], feed.tables[name], rows, self._key(name), out)

        for name in self.schedule.loads:
            yield Op(name, True, partial(load, name))
        measured: set[int] = set()
        for index, (stage, call) in enumerate(zip(self.schedule.stages, self.calls, strict=True)):
            if stage.scores:
                continue
            yield Op(stage.layer.name, True, partial(stage.layer.forward, call), stage.tensors)
            buffers = [s for s, i in enumerate(stage.tensors) if self.schedule.tensors[i].kind == "buffer"]
            if self.schedule.training and buffers:
                fresh = [stage.tensors[slot] not in measured for slot in buffers]
                measured.update(stage.tensors)
                yield Op(stage.layer.name, True, partial(self._measure, index, stage, call, buffers, fresh))

    def _measure(self, index: int, stage: Stage, call: Call, slots: list[int], fresh: list[bool]) -> None:
        """Writes the new values of a layer's buffers. Of layers that share a buffer, the first decides."""
        new = [self._grad(index, stage, slot, "buffer") for slot in slots]
        stage.layer.statistics(call, new)
        for slot, value, counts in zip(slots, new, fresh, strict=True):
            value *= self.control.fields["weight"]
            if counts and self._plan.accumulate:
                self.device.add(value, _tensor_of(self._binding.grads, stage, slot))

    def _backward(self) -> Iterator[Op]:
        backwards = list(enumerate(self.schedule.stages))[::-1]
        first_use = {tensor: index for index, stage in backwards for tensor in stage.tensors}
        for index, stage in backwards:
            tensors = dict.fromkeys(reversed(stage.tensors)) if self.schedule.training else ()
            done = [tensor for tensor in tensors if first_use[tensor] == index]
            if stage.goes_back:
                yield Op(stage.layer.name, False, partial(self._go_back, index, stage), done)
            elif done:
                yield Op(stage.layer.name, False, _nothing, done)
        if unused := [i for i in range(len(self._binding.grads)) if i not in first_use]:
            yield Op("", False, _nothing, unused)
        if tail := self._binding.tail:
            yield Op("update", False, partial(self._end, tail))

    def _go_back(self, index: int, stage: Stage) -> None:
        device, arrays, call = self.device, self._arrays, self.calls[index]
        stage.layer.backward(call)
        for slot, source in enumerate(stage.inputs):
            if ("dx", index, slot) in arrays:
                device.add(call.dx[slot], arrays["dy", source])
        if stage.scores:
            with device.aside():
                device.tally(call.output, self._binding.totals[self.schedule.scores.index(stage.layer)])  # type: ignore[arg-type]
        for slot, tensor in enumerate(stage.tensors):
            if ("grad", index, slot) in arrays and is_learned(self.schedule.tensors[tensor]):
                with device.aside():
                    device.add(call.grads[slot], _tensor_of(self._binding.grads, stage, slot))

    def _end(self, tail: Tail) -> None:
        self.device.join()
        tail.run(self.control.fields, self._binding.totals)

    def segments(self, split: bool) -> list[OpGroup]:
        """A forward segment begins with a large tensor. A backward one ends with enough gradients done."""
        least = SEGMENT_BYTES if self.schedule.gpu else 1
        sizes = [4 * tensor.size for tensor in self.schedule.tensors]
        ops = self.ops()
        if not split or sum(sizes) < least:
            return [OpGroup(self, ops)]
        segments, finished = [ops[:1]], 0
        for before, op in itertools.pairwise(ops):
            own = sum(sizes[tensor] for tensor in op.tensors)
            full = finished >= least and op.run is not _nothing
            begins = own >= least if op.forward else before.forward or full
            if begins:
                segments.append([])
                finished = 0
            segments[-1].append(op)
            finished += 0 if op.forward else own
        return [OpGroup(self, own) for own in segments]


def _tensor_of(arrays: Sequence[Array], stage: Stage, slot: int) -> Array:
    """Returns a stage's array among the parameters or the gradients, in the shape that its layer declared."""
    return arrays[stage.tensors[slot]].reshape(stage.layer.tensors[slot].spec.shape)


def _nothing() -> None:
    """Does nothing: it stands for tensors whose gradients need no work."""
