"""Finds the order in which a phase's layers run, and which of them are needed."""

import heapq
from collections.abc import Iterable, Sequence

from pscluster.worker.compat.singa.checks import SingaDraft
from pscluster.worker.proto.text import Block


def in_order(layers: Sequence[Block], phase: str, draft: SingaDraft) -> dict[Block, list[Block]]:
    """Returns each layer with its sources, after them, and otherwise in the file's order.

    An RBM's visible layer does not count the hidden one as a source. A layer that cannot be placed has none.
    """
    named: dict[str, Block] = {}
    for layer in layers:
        if (first := named.setdefault(draft.required(layer, "name"), layer)) is not layer and layer.name:
            why = f"line {first.place().line} has a layer {layer.name!r} in {phase} too"
            draft.refuse(layer.place("name"), f"{why}; rename one, or give each its phase with `include`")
    sources = {layer: _sources(layer, named, phase, draft) for layer in layers}
    readers: dict[Block, list[int]] = {layer: [] for layer in layers}
    for index, layer in enumerate(layers):
        for source in sources[layer]:
            readers[source].append(index)
    waiting = [len(sources[layer]) for layer in layers]
    ready, ordered = [index for index, count in enumerate(waiting) if not count], {}
    while ready:
        layer = layers[heapq.heappop(ready)]
        ordered[layer] = sources[layer]
        for index in readers[layer]:
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    if stuck := [layer for layer in layers if layer not in ordered]:
        why = f"{stuck[0].name} depends on a circle of `srclayers`; only an RBM's two layers may form one"
        draft.refuse(stuck[0].place("srclayers"), why)
    return ordered | {layer: [] for layer in stuck}


def leading_to(ends: Iterable[Block], ordered: dict[Block, list[Block]]) -> set[Block]:
    wanted = set(ends)
    for layer in reversed(ordered):
        if layer in wanted:
            wanted.update(ordered[layer])
    return wanted


def _sources(layer: Block, named: dict[str, Block], phase: str, draft: SingaDraft) -> list[Block]:
    for index, name in enumerate(layer.srclayers):
        if name not in named:
            why = f"{layer.name} reads {name!r}, and no layer of {phase} has that name"
            draft.refuse(layer.place("srclayers", index), f"{why}; correct it, or the layers' `include`")
    found = [named[name] for name in layer.srclayers if name in named]
    return [source for source in found if (layer.type, source.type) != ("kRBMVis", "kRBMHid")]
