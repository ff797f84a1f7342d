"""Translates a SINGA 0.3 job.conf into a job."""

import os
from pathlib import Path
from typing import Any

from pscluster.common.spec.data import FILE_KEYS, raw_sources, set_key
from pscluster.worker.compat.open import OpenedJob, Wish
from pscluster.worker.compat.singa.checks import (
    SingaDraft,
    check_phases,
    check_training,
    layers_of,
    refuse_other_files,
    tell_unread,
)
from pscluster.worker.compat.singa.feeds import INPUT_TYPES
from pscluster.worker.compat.singa.net import PhaseNet, model_section
from pscluster.worker.compat.singa.topology import Topology
from pscluster.worker.compat.singa.updater import optimizer_section
from pscluster.worker.data.samples.form import TEST, TRAIN
from pscluster.worker.proto.schema import SINGA
from pscluster.worker.proto.text import Block, load_text, parse_text

_TESTS = {TEST: ("kTest", "test"), "val": ("kVal", "validate")}
"""For each of our test sets, SINGA's phase and the first word of its fields."""
_MAX_AVERAGE = 1_000_000


def translate(path: Path, wish: Wish) -> OpenedJob:
    """Returns the job that a job.conf describes. Raises one InputError with all that cannot be run."""
    job, draft = parse_text(load_text(path), SINGA.Job, str(path)), SingaDraft(path, wish)
    refuse_other_files(job, path)
    draft.refuse_unknown(job)
    check_phases(job.neuralnet, draft)
    # What only training needs is no fault in a model that is opened for its layers.
    training = draft if wish.training else SingaDraft(path, wish)
    check_training(job, training)
    topology = Topology(job, training)
    nets = _phase_nets(job, draft, topology)
    # A job without tests predicts with the layers that it trained.
    test = nets.get(TEST) or PhaseNet(job, nets[TRAIN].phase, TEST, SingaDraft(path, wish), topology)
    model, factor = model_section(nets | {TEST: test}, draft)
    batches = {phase: net.feeds.batch(job.neuralnet.partition_dim) for phase, net in nets.items()}
    batch, summed = batches[TRAIN] * topology.batches, topology.group_size * factor
    draft.put(("name",), job.name or None)
    draft.put(("model",), model)
    draft.put(("data",), {})
    _put_data(job, nets, draft, batches | {TRAIN: batch}, topology.stretch)
    draft.put(("train",), _train_section(job, training, batch, topology.stretch))
    rest = {
        "optimizer": optimizer_section(job.updater, training, stretch=topology.stretch, summed=summed),
        "sync": topology.sync_section(),
        "cluster": topology.cluster_section(),
        "checkpoint": _checkpoint_section(job, topology.stretch),
    }
    draft.check()
    if not training.faults:
        for key, section in rest.items():
            draft.put((key,), section)
    _find_files(job, draft)
    if wish.training:
        tell_unread(job, [layer for net in nets.values() for layer in net.kept], draft)
    batches.setdefault(TEST, batches[TRAIN])
    inputs = {phase: net.feeds.inputs(wish.shape) for phase, net in nets.items()}
    return draft.opened("singa", batches=batches, inputs=inputs if all(inputs.values()) else {})


def _phase_nets(job: Block, draft: SingaDraft, topology: Topology) -> dict[str, PhaseNet]:
    wish = draft.wish

    def has_input(phase: str) -> bool:
        return any(layer.type in INPUT_TYPES for layer in layers_of(job.neuralnet, phase))

    def is_on(name: str) -> bool:
        phase, word = _TESTS[name]
        steps, every = getattr(job, f"{word}_steps"), getattr(job, f"{word}_freq")
        return steps > 0 and every > 0 if wish.training else has_input(phase) and (name == TEST or steps > 0)

    first = "kTrain" if wish.training else next(filter(has_input, ("kTrain", "kTest", "kDeploy")), "kTrain")
    phases = {TRAIN: first} | {name: _TESTS[name][0] for name in filter(is_on, _TESTS)}
    return {name: PhaseNet(job, phase, name, draft, topology) for name, phase in phases.items()}


def _put_data(
    job: Block, nets: dict[str, PhaseNet], draft: SingaDraft, batches: dict[str, int], stretch: int
) -> None:
    for phase, net in nets.items():
        if not net.feeds.names:
            continue
        key, batch = ("data", *set_key(phase)), batches[phase]
        source = net.feeds.source(key, batch)
        if phase != TRAIN:
            word = _TESTS[phase][1]
            source |= {"samples": max(getattr(job, f"{word}_steps"), 0) * batch or None, "batch": batch}
            source |= _cadence(job, word, stretch)
            draft.mark((*key, "samples"), job.place(f"{word}_steps"))
        draft.put(key, source)


def _train_section(job: Block, draft: SingaDraft, batch: int, stretch: int) -> dict[str, Any]:
    draft.mark(("train",), job.place("train_steps"))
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


def _find_files(job: Block, draft: SingaDraft) -> None:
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
