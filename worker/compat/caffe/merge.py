"""Makes one list of layers from those of several nets. A layer that they have alike is listed once."""

from collections.abc import Mapping, Sequence
from typing import Any

from pscluster.worker.compat.caffe.builder import Made
from pscluster.worker.data.samples.form import DATA
from pscluster.worker.engine.layers.base import LAYERS
from pscluster.worker.engine.layers.score import Score


def is_score(options: Mapping[str, Any]) -> bool:
    return issubclass(LAYERS[options["type"]], Score)


def merge(nets: Mapping[str, Sequence[Made]]) -> list[Made]:
    """`nets` has each phase's layers. Inputs that the engine would choose anyway are left out."""
    merged: list[tuple[Made, list[str]]] = []
    for phase, layers in nets.items():
        at, places = 0, {made.options["name"]: [] for made, _ in merged}  # type: ignore[var-annotated]
        for index, (made, _) in enumerate(merged):
            places[made.options["name"]].append(index)
        earlier, merged = merged, []
        for made in layers:
            alike = (i for i in places.get(made.options["name"], ()) if earlier[i][0].options == made.options)
            if (found := next((index for index in alike if index >= at), None)) is None:
                merged.append((made, [phase]))
            else:
                earlier[found][1].append(phase)
                merged, at = merged + earlier[at : found + 1], found + 1
        merged += earlier[at:]
    previous, result = dict.fromkeys(nets, DATA), []
    for made, phases in merged:
        options = dict(made.options)
        inputs = options["inputs"]
        if len(inputs) == 1:
            options["inputs"] = inputs[0]
            if all(previous[phase] == inputs[0] for phase in phases):
                del options["inputs"]
        if len(phases) < len(nets):
            options["phase"] = phases if len(phases) > 1 else phases[0]
        if not is_score(options):
            previous |= dict.fromkeys(phases, options["name"])
        result.append(Made(options, made.place))
    return result
