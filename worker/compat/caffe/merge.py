"""Makes one list of layers from those of several nets. A layer that they have alike is listed once."""

from collections.abc import Mapping, Sequence
from typing import Any

from pscluster.worker.compat.draft import Made, merge_phases
from pscluster.worker.data.samples.form import DATA
from pscluster.worker.engine.layers.base import LAYERS
from pscluster.worker.engine.layers.score import Score


def is_score(options: Mapping[str, Any]) -> bool:
    return issubclass(LAYERS[options["type"]], Score)


def merge(nets: Mapping[str, Sequence[Made]]) -> list[Made]:
    """Returns one list from each phase's layers. Inputs that the engine would choose anyway are left out."""
    previous, result = dict.fromkeys(nets, DATA), []
    for made, phases in merge_phases(nets):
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
