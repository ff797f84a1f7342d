"""The `neuralnet` block as the `model` section, and as a data set for each phase."""

from collections.abc import Mapping
from typing import Any

from pscluster.worker.compat.draft import merge_phases
from pscluster.worker.compat.singa.builder import UNKNOWN, PhaseBuilder
from pscluster.worker.compat.singa.checks import SingaDraft
from pscluster.worker.compat.singa.feeds import INPUT_TYPES
from pscluster.worker.compat.singa.layers import OUTPUTS, REFUSED, SCORES, TRANSLATORS
from pscluster.worker.compat.singa.order import leading_to
from pscluster.worker.compat.singa.topology import Topology
from pscluster.worker.data.samples.form import TEST, TRAIN
from pscluster.worker.proto.text import Block


class PhaseNet(PhaseBuilder):
    """The layers of one of SINGA's phases. Only those that lead to a score or a prediction are kept."""

    def __init__(self, job: Block, phase: str, name: str, draft: SingaDraft, topology: Topology) -> None:
        super().__init__(job, phase, name, draft, topology)
        ends = self._predictions()
        scores = [layer for layer in self.layers if layer.type in SCORES]
        self.kept = leading_to([*scores, *(ends if name == TEST or not scores else ())], self.sources)
        for layer in self.sources:
            self._translate(layer, wanted=layer in ends)
        named = (self.values[layer].name for layer in ends if layer in self.kept)
        self.outputs = list(filter(None, dict.fromkeys(named)))
        if not self.feeds.names and not draft.faults:
            why = f"the net reads no input layer in {phase}; add a kRecordInput with `include: {phase}`"
            draft.refuse(job.neuralnet.place(), why)

    def _predictions(self) -> list[Block]:
        """Returns what an output layer would write, or else the unread hidden units or probabilities."""
        sources = self.sources
        read = {source for own in sources.values() for source in own}
        written = [s for layer, own in sources.items() if layer.type in OUTPUTS for s in own[:1]]
        ends = [layer for layer in sources if layer not in read]
        if any(layer.type in SCORES for layer in sources):
            ends = [layer for layer in ends if layer.type in ("kRBMHid", "kSoftmax", "kCudnnSoftmax")]
        return [layer for layer in written + ends if layer.type not in (*OUTPUTS, *INPUT_TYPES, *SCORES)]

    def _translate(self, layer: Block, *, wanted: bool) -> None:
        draft, kind = self.draft, layer.type
        layer.ignore("share_src_blobs", "partition_dim")
        self.values[layer] = UNKNOWN
        if kind in REFUSED:
            self.refuse(layer, REFUSED[kind])
        elif kind == "kUserLayer":
            cure = ["a built-in type, or convert the job and add the layer as a plugin"]
            draft.refuse_own(layer, "a layer", cure)
        elif kind in OUTPUTS and layer in self.kept:
            self.refuse(layer, "is an output layer, which no other layer can read")
        elif kind in OUTPUTS:
            draft.notice(layer.place(), f"{layer.name} is left out; `ps-model predict` writes predictions")
        elif layer in self.kept:
            for index, source in enumerate(self.sources[layer]):
                if source.type in SCORES and (source.type, kind) != ("kRBMVis", "kRBMHid"):
                    why = f"{layer.name} reads {source.name}, which gives a figure and no features"
                    draft.refuse(layer.place("srclayers", index), f"{why}; read its source")
            self.values[layer] = TRANSLATORS[kind](self, layer)
        elif not wanted and kind not in INPUT_TYPES:
            draft.notice(layer.place(), f"{layer.name} is left out, since no loss or metric depends on it")


def model_section(phases: Mapping[str, PhaseNet], draft: SingaDraft) -> tuple[dict[str, Any], float]:
    """Returns the `model` section, and SINGA's gradient as a multiple of ours."""
    merged = merge_phases({phase: net.entries for phase, net in phases.items()})
    layers = [made.options for made, _ in merged]
    factor = _report_whole_losses(layers)
    mults = phases[TRAIN].params.gradient_mults()
    for index, ((layer, place), own) in enumerate(merged):
        draft.mark(("model", "layers", index), place)
        if len(own) < len(phases):
            layer["phase"] = own
        for param in layer.get("params") or ():
            if (mult := factor * mults.get(param.get("name"), 1)) != 1:
                param["gradient_mult"] = mult
    test = phases[TEST]
    section = {"layers": layers, "loss": "none", "inputs": test.feeds.shapes, "outputs": test.outputs or None}
    return section, factor


def _report_whole_losses(layers: list[dict[str, Any]]) -> float:
    """Returns the factor for the gradient.

    If all losses are Euclidean, their halving moves to the gradient, so that the job's loss is the one that
    SINGA prints. Halving is exact, so the updates are the same.
    """
    losses = [layer for layer in layers if layer["type"] in ("mse", "softmax_cross_entropy", "rbm")]
    if not losses or any(layer.get("weight") != 0.5 for layer in losses):
        return 1.0
    for layer in losses:
        del layer["weight"]
    return 0.5
