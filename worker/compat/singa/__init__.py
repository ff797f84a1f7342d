"""Translates a SINGA 0.3 job.conf into a job."""

import os
from pathlib import Path
from typing import Any

from pscluster.common.spec.data import FILE_KEYS, raw_sources, set_key
from pscluster.worker.compat.draft import Draft, Wish
from pscluster.worker.compat.singa.feeds import INPUT_TYPES
from pscluster.worker.compat.singa.net import PhaseNet, model_section
from pscluster.worker.compat.singa.order import check_phases, layers_of
from pscluster.worker.compat.singa.report import ImportReport
from pscluster.worker.compat.singa.screen import check_training, refuse_other_files, tell_unread
from pscluster.worker.compat.singa.topology import Topology
from pscluster.worker.compat.singa.updater import optimizer_section
from pscluster.worker.data.samples.form import DATA, TEST, TRAIN
from pscluster.worker.proto.schema import SINGA
from pscluster.worker.proto.text import Block, read_text

_TESTS = {TEST: ("kTest", "test"), "val": ("kVal", "validate")}
"""For each of our test sets, SINGA's phase and the first word of its fields."""
_MAX_AVERAGE = 1_000_000


def translate(path: Path, wish: Wish) -> Draft:
    """Returns the job that a job.conf describes. Raises one InputError with all that cannot be run."""
    job, draft = read_text(path, SINGA.Job), Draft()
    refuse_other_files(job, path)
    report = ImportReport(draft)
    report.faults.add_unknown(job)
    check_phases(job.neuralnet, report)
    # What only training needs is no fault in a model that is opened for its layers.
    training = report if wish.training else ImportReport(Draft())
    check_training(job, training)
    topology = Topology(job, training)
    nets = _phase_nets(job, report, topology, wish)
    model, factor = model_section(nets if TEST in nets else nets | {TEST: _twin(job, topology, nets)}, report)
    draft.batches = {phase: net.feeds.batch(job.neuralnet.partition_dim) for phase, net in nets.items()}
    batch = draft.batches[TRAIN] * topology.batches
    draft.raw = {
        "name": job.name or None,
        "model": model,
        "data": _data_section(job, nets, draft, batch, topology.stretch),
        "train": _train_section(job, training, batch, topology.stretch),
    }
    summed = topology.group_size * factor
    rest = {
        "optimizer": optimizer_section(job.updater, training, stretch=topology.stretch, summed=summed),
        "sync": topology.sync_section(),
        "cluster": topology.cluster_section(),
        "checkpoint": _checkpoint_section(job, topology.stretch),
    }
    report.faults.check()
    if not training.faults:
        draft.raw |= rest
    _find_files(job, draft)
    draft.batches.setdefault(TEST, draft.batches[TRAIN])
    draft.inputs = _inputs(nets, wish)
    if wish.training:
        tell_unread(job, [layer for net in nets.values() for layer in net.kept], report)
    return draft


def _phase_nets(job: Block, report: ImportReport, topology: Topology, wish: Wish) -> dict[str, PhaseNet]:
    def has_input(phase: str) -> bool:
        return any(layer.type in INPUT_TYPES for layer in layers_of(job.neuralnet, phase))

    def is_on(name: str) -> bool:
        phase, word = _TESTS[name]
        steps, every = getattr(job, f"{word}_steps"), getattr(job, f"{word}_freq")
        return steps > 0 and every > 0 if wish.training else has_input(phase) and (name == TEST or steps > 0)

    first = "kTrain" if wish.training else next(filter(has_input, ("kTrain", "kTest", "kDeploy")), "kTrain")
    nets = {TRAIN: PhaseNet(job, first, report, topology, training=True, predicts=False)}
    for name in filter(is_on, _TESTS):
        nets[name] = PhaseNet(job, _TESTS[name][0], report, topology, training=False, predicts=name == TEST)
    return nets


def _twin(job: Block, topology: Topology, nets: dict[str, PhaseNet]) -> PhaseNet:
    """Returns a test net for a job without tests, which predicts with the layers that it trained."""
    return PhaseNet(job, nets[TRAIN].phase, ImportReport(Draft()), topology, training=False, predicts=True)


def _data_section(job: Block, nets: dict[str, PhaseNet], draft: Draft, batch: int, stretch: int) -> Any:
    data: dict[str, Any] = {}
    for phase, net in nets.items():
        if not net.feeds.names:
            continue
        key, own = set_key(phase), draft.batches[phase]
        source = net.feeds.source(("data", *key), batch if phase == TRAIN else own)
        if phase != TRAIN:
            word = _TESTS[phase][1]
            source |= {"samples": max(getattr(job, f"{word}_steps"), 0) * own or None, "batch": own}
            source |= _cadence(job, word, stretch)
            draft.places["data", *key, "samples"] = job.place(f"{word}_steps")
        (data.setdefault("tests", {}) if len(key) > 1 else data)[phase] = source
    return data


def _train_section(job: Block, report: ImportReport, batch: int, stretch: int) -> dict[str, Any]:
    report.mark(("train",), job.place("train_steps"))
    display = {"every": 0, **_cadence(job, "disp", stretch), "step_divisor": stretch}
    display["average"] = min(max(display["every"], 1), _MAX_AVERAGE)
    return {
        "steps": max(job.train_steps, 0) * stretch,
        "batch": batch,
        "shuffle": False,
        "wrap": True,
        "test_at_start": True,
        "display": {"style": "singa", **display},
    }


def _checkpoint_section(job: Block, stretch: int) -> dict[str, Any]:
    export = {"format": "singa", "periodic": job.checkpoint_freq > 0, "step_divisor": stretch}
    section = {"export": export, **_cadence(job, "checkpoint", stretch)}
    if job.checkpoint_after == job.checkpoint_freq:  # So that `--set checkpoint.every` moves the first too.
        section.pop("first", None)
    return section


def _cadence(job: Block, word: str, stretch: int) -> dict[str, int]:
    after, every = getattr(job, f"{word}_after"), getattr(job, f"{word}_freq")
    if every <= 0:
        return {}
    first = after if after >= 0 else after % every
    return {"every": every * stretch} | ({"first": first * stretch} if first else {})


def _find_files(job: Block, draft: Draft) -> None:
    """Resolves the job's paths.

    The workspace need not exist yet, so it starts from the same folder as the training data does.
    """
    root = ""
    for key, source in raw_sources(draft.raw["data"]):
        for name in FILE_KEYS:
            if isinstance(given := source.get(name), str) and given:
                source[name] = draft.find(given, job.place())
                if (*key, name) == (TRAIN, "path") and source[name] != given:
                    root = str(Path(source[name])).removesuffix(str(Path(given)))
    if paths := [draft.find(path, job.place()) for path in job.checkpoint_path]:
        draft.put(("model", "weights"), paths, job.place("checkpoint_path"))
    if (workspace := job.cluster.workspace) and "checkpoint" in draft.raw:
        folder = os.path.abspath(Path(root, workspace, "checkpoint"))
        draft.put(("checkpoint", "export", "copy_to"), folder, job.cluster.place("workspace"))


def _inputs(nets: dict[str, PhaseNet], wish: Wish) -> dict[str, Any]:
    inputs = {
        phase: net.feeds.inputs({DATA: wish.shape} if wish.shape else {}) for phase, net in nets.items()
    }
    return inputs if all(inputs.values()) else {}
