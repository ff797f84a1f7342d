"""One kind of pass over one number of samples, bound to its arrays. A GPU replays it as CUDA graphs."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.base.shapes import Array
from pscluster.worker.engine.execute.feed import Feed
from pscluster.worker.engine.execute.memory import MemoryPlan
from pscluster.worker.engine.graph.stages import Schedule, Stage, is_learned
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


@dataclass
class OpGroup:
    """Operations that are launched together, and on a GPU recorded as one graph."""

    ops: list[Op] = field(default_factory=list)
    replay: Callable[[], None] | None = None

    @functools.cached_property
    def forward(self) -> bool:
        """Tells whether it is all of forward.

        Then it has no lasting effect, except on the slots of buffers.
        """
        return all(op.forward for op in self.ops)

    @functools.cached_property
    def reads(self) -> list[int]:
        return [tensor for op in self.ops if op.forward for tensor in op.tensors]

    @functools.cached_property
    def finishes(self) -> list[int]:
        return [tensor for op in self.ops if not op.forward for tensor in op.tensors]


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

    def __init__(
        self,
        device: Device,
        schedule: Schedule,
        plan: MemoryPlan,
        block: Array,
        binding: Binding,
        *,
        n: int,
        accumulate: bool,
        split: bool,
    ) -> None:
        self._device, self._schedule, self._binding, self._accumulate = device, schedule, binding, accumulate
        self._arrays = {key: buffer.within(block) for key, buffer in plan.buffers.items()}
        self._workspaces = [array for key, array in self._arrays.items() if key[0] == "workspace"]  # type: ignore[index]
        self.random = [name for name in schedule.loads if binding.feed.forms[name].random]
        self.random += [stage.layer.name for stage in schedule.stages if stage.layer.random]
        fields = [
            ("rows", np.int64, (n,)),
            ("keys", np.uint64, (len(self.random) + 1, 2)),
            ("factors", np.float32, (len(schedule.scores) + 1,)),
            ("weight", np.float32, (1,)),
            *(binding.tail.fields if binding.tail else ()),
        ]
        self.control = device.control(np.dtype(fields, align=True))
        self.calls = calls = [self._call(index, stage, n) for index, stage in enumerate(schedule.stages)]
        self.ops = [*self._forward(calls), *self._backward(calls)]
        self.segments = self._cut() if split else [OpGroup(self.ops)]
        self.results = {name: self._arrays["y", value] for name, value in schedule.results.items()}
        with device.working(schedule.tf32, self._workspaces):
            for stage, call in zip(schedule.stages, calls, strict=True):
                stage.layer.prepare(call)
        for spec, grad in zip(schedule.tensors, binding.grads, strict=False):
            if spec.kind == "param" and not is_learned(spec):
                grad.fill(0)

    def run(self, segment: OpGroup) -> None:
        """Runs a segment.

        The first time it runs as written, which loads its kernels, and is then recorded.
        """
        if segment.replay:
            return segment.replay()
        work = functools.partial(self._work, segment.ops)
        work()
        segment.replay = self._device.record(work)

    def _work(self, ops: Sequence[Op]) -> None:
        device = self._device
        with device.working(self._schedule.tf32, self._workspaces):
            for op in ops:
                with device.labelled(op.layer, op.forward):
                    op.run()

    def _key(self, name: str) -> Array:
        return self.control.fields["keys"][self.random.index(name) if name in self.random else -1]

    def _call(self, index: int, stage: Stage, n: int) -> Call:
        arrays, layer, schedule = self._arrays, stage.layer, self._schedule
        use = schedule.use(stage, n)
        params = [
            self._binding.params[i].reshape(t.spec.shape)
            for i, t in zip(stage.tensors, layer.tensors, strict=True)
        ]
        rooms = {
            name: arrays["room", index, name] for name in layer.rooms(use) if ("room", index, name) in arrays
        }
        inputs = [arrays["y", source] for source in stage.inputs]
        call = Call(
            self._device, use, inputs, params, arrays["y", stage.output], rooms, self._key(layer.name)
        )
        if stage.scores:
            at = schedule.scores.index(layer)  # type: ignore[arg-type]
            call.dy = self.control.fields["factors"][at : at + 1]
        else:
            call.dy = arrays.get(("dy", stage.output))
        call.dx = [
            arrays.get(("dx", index, slot), arrays["dy", source]) if wanted else None
            for slot, (source, wanted) in enumerate(zip(stage.inputs, stage.wants, strict=True))
        ]
        if stage.learns:
            call.grads = [self._grad(index, stage, slot, "param") for slot in range(len(params))]
        return call

    def _grad(self, index: int, stage: Stage, slot: int, kind: str) -> Array:
        tensor = stage.tensors[slot]
        if self._schedule.tensors[tensor].kind != kind:
            return None
        own = self._binding.grads[tensor].reshape(stage.layer.tensors[slot].spec.shape)
        return self._arrays.get(("grad", index, slot), own)

    def _forward(self, calls: Sequence[Call]) -> Iterator[Op]:
        device, feed, rows = self._device, self._binding.feed, self.control.fields["rows"]

        def load(name: str) -> None:
            if name == self._schedule.loads[0]:
                self.control.fetch()
            device.load_input(
                feed.forms[name], feed.tables[name], rows, self._key(name), self._arrays["y", name]
            )

        for name in self._schedule.loads:
            yield Op(name, True, functools.partial(load, name))
        measured: set[int] = set()
        for index, (stage, call) in enumerate(zip(self._schedule.stages, calls, strict=True)):
            if stage.scores:
                continue
            yield Op(stage.layer.name, True, functools.partial(stage.layer.forward, call), stage.tensors)
            buffers = [s for s, i in enumerate(stage.tensors) if self._schedule.tensors[i].kind == "buffer"]
            if self._schedule.training and buffers:
                fresh = [stage.tensors[slot] not in measured for slot in buffers]
                measured.update(stage.tensors)
                yield Op(
                    stage.layer.name,
                    True,
                    functools.partial(self._measure, index, stage, call, buffers, fresh),
                )

    def _measure(self, index: int, stage: Stage, call: Call, slots: list[int], fresh: list[bool]) -> None:
        """Writes the new values of a layer's buffers. Of layers that share a buffer, the first decides."""
        new = [self._grad(index, stage, slot, "buffer") for slot in slots]
        stage.layer.statistics(call, new)
        for slot, value, counts in zip(slots, new, fresh, strict=True):
            value *= self.control.fields["weight"]
            if counts and self._accumulate:
                self._device.add(value, self._binding.grads[stage.tensors[slot]].reshape(value.shape))

    def _backward(self, calls: Sequence[Call]) -> Iterator[Op]:
        schedule, tail = self._schedule, self._binding.tail
        first_use = {
            i: index for index, stage in reversed(list(enumerate(schedule.stages))) for i in stage.tensors
        }
        for index, stage in reversed(list(enumerate(schedule.stages))):
            done = [
                i
                for i in dict.fromkeys(reversed(stage.tensors))
                if first_use[i] == index and schedule.training
            ]
            if stage.goes_back:
                yield Op(
                    stage.layer.name,
                    False,
                    functools.partial(self._go_back, index, stage, calls[index]),
                    done,
                )
            elif done:
                yield Op(stage.layer.name, False, _nothing, done)
        if unused := [i for i in range(len(self._binding.grads)) if i not in first_use]:
            yield Op("", False, _nothing, unused)
        if tail:
            yield Op("update", False, functools.partial(self._end, tail))

    def _go_back(self, index: int, stage: Stage, call: Call) -> None:
        device, arrays = self._device, self._arrays
        stage.layer.backward(call)
        for slot, source in enumerate(stage.inputs):
            if ("dx", index, slot) in arrays:
                device.add(call.dx[slot], arrays["dy", source])
        if stage.scores:
            with device.aside():
                device.tally(call.output, self._binding.totals[self._schedule.scores.index(stage.layer)])  # type: ignore[arg-type]
        for slot, tensor in enumerate(stage.tensors):
            if ("grad", index, slot) in arrays and is_learned(self._schedule.tensors[tensor]):
                with device.aside():
                    device.add(call.grads[slot], self._binding.grads[tensor].reshape(call.grads[slot].shape))

    def _end(self, tail: Tail) -> None:
        self._device.join()
        tail.run(self.control.fields, self._binding.totals)

    def _cut(self) -> list[OpGroup]:
        """Cuts the operations into segments.

        A forward segment begins with a large tensor, and a backward one ends when enough gradients are
        finished.
        """
        least = SEGMENT_BYTES if self._schedule.gpu else 1
        sizes = [4 * tensor.size for tensor in self._schedule.tensors]
        if sum(sizes) < least:
            return [OpGroup(self.ops)]
        segments, finished = [OpGroup()], 0
        for before, op in zip([self.ops[0], *self.ops], self.ops, strict=False):
            own = sum(sizes[tensor] for tensor in op.tensors)
            begins = (
                own >= least
                if op.forward
                else before.forward or (finished >= least and op.run is not _nothing)
            )
            if begins and segments[-1].ops:
                segments.append(OpGroup())
                finished = 0
            segments[-1].ops.append(op)
            finished += 0 if op.forward else own
        return segments


def _nothing() -> None:
    """Does nothing: it stands for tensors whose gradients need no work."""
