"""Translates a Caffe solver, or a net on its own, into a job."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pscluster.common.errors import InputError
from pscluster.common.spec.data import set_key
from pscluster.worker.compat.caffe.net import CaffeNet
from pscluster.worker.compat.caffe.reading import (
    CaffeFile,
    CaffeLayer,
    NetInState,
    NetState,
    layers_in,
    read_file,
)
from pscluster.worker.compat.caffe.solver import Solver
from pscluster.worker.compat.caffe.sources import for_test
from pscluster.worker.compat.draft import Draft, Made, merge_phases
from pscluster.worker.compat.open import OpenedJob, Wish
from pscluster.worker.data.samples.form import DATA, TEST, TRAIN
from pscluster.worker.engine.layers.base import LAYERS
from pscluster.worker.engine.layers.score import Score
from pscluster.worker.proto.binary import Malformed
from pscluster.worker.proto.caffemodel import read_weights
from pscluster.worker.proto.text import Block, FileLine

MAX_TEST_NETS = 64
_TRAINING_NETS = ("net", "net_param", "train_net", "train_net_param")


def translate(path: Path, wish: Wish) -> OpenedJob:
    """Returns the job that a Caffe file describes. Raises one InputError with every fault of the files."""
    return _Importer(path, wish).run()


class _Importer:
    """One translation, run by `translate`. It owns the draft, the faults and the files read so far."""

    def __init__(self, path: Path, wish: Wish) -> None:
        self._wish, self._draft = wish, Draft(path, wish, {"name": None, "model": {}})
        self._file = read_file(path)
        self._solver = self._file.block if self._file.is_solver else None
        self._files: dict[str, CaffeFile | None] = {}

    def run(self) -> OpenedJob:
        draft, solver = self._draft, self._solver
        if settings := solver and Solver(solver, draft):
            settings.translate()
        uses = self._solver_nets(solver) if solver else self._lone_net()
        nets: dict[str, CaffeNet] = {}
        for phase, use in uses.items():
            nets[phase] = net = CaffeNet(draft, use, phase, nets.get(TRAIN), solver)
            net.translate()
            if self._wish.training and not self._overrides(r"data\b"):
                for place, text in net.data.unfed:
                    draft.refuse(place, text)
            if not (net.built.made or draft.faults):
                problem = f"the {use.state.phase} net has no layer that computes anything"
                draft.refuse(use.block.place(), problem)
        seen = [net.data.seen for net in nets.values()]
        if any(seen) and not all(seen) and not (self._wish.training or self._wish.shape):
            return translate(draft.path, self._wish._replace(shape=next(filter(None, seen))))
        draft.check()
        nets.setdefault(TRAIN, next(iter(nets.values())))
        draft.put(("name",), next(iter(uses.values())).block.name[:255].strip() or None)
        known = self._put_model(nets)
        self._put_data(nets, uses, known.get("inputs", {}).get(TEST))
        self._note_idle_fields(uses)
        job = draft.opened("caffe", **known)
        return settings.settle(job) if settings else job

    def _use(self, file: CaffeFile, phase: str, given: Block | None = None, test_iter: int = 0) -> NetInState:
        state, wish = NetState(phase).merged(file.block.state), self._wish
        state = state.merged(given) if given else state
        level = state.level if wish.level is None else wish.level
        # Whoever runs a net on its own chooses the phase.
        state = NetState(state.phase if self._solver else phase, level, (*state.stages, *wish.stages))
        return NetInState(file.block, state, layers_in(file, state, self._draft), test_iter)

    def _lone_net(self) -> dict[str, NetInState]:
        path, file = self._draft.path, self._file
        uses = {TRAIN: self._use(file, "TRAIN"), TEST: self._use(file, "TEST")}
        fed = {phase: use for phase, use in uses.items() if use.is_fed}
        if file.binary and not fed:
            raise InputError(
                f"{path} describes no whole net; name the net or the solver, and give weights to --weights"
            )
        if not (file.block.layer or file.block.layers):
            self._draft.refuse(file.block.place(), "this is neither a solver nor a net with layers")
            self._draft.check()
        if self._wish.training:
            raise InputError(f"{path} is a net, and training needs a solver; name the one whose `net` it is")
        if file.binary and _has_blobs(path, uses[TRAIN].layers):
            self._draft.put(("model", "weights"), str(path))
        if len(fed) == 1:
            (own,), (other,) = fed, uses.keys() - fed.keys()
            problem = f"in the phase {other.upper()} the net has no data layer, which may need a stage"
            self._draft.notice(file.block.place(), f"{problem}; the {own.upper()} net stands in")
        return fed or {TEST: uses[TEST]}

    def _named(self, solver: Block, field: str, index: int = 0) -> CaffeFile | None:
        given, place = getattr(solver, field), solver.place(field, index)
        given = given[index] if isinstance(given, list) else given
        if isinstance(given, Block):
            return CaffeFile(given, False, self._file.binary)
        if given not in self._files:
            path, self._files[given] = Path(self._draft.find(given, place)), None
            if not (given and given.isprintable() and os.path.isfile(path)):
                cure = "paths start from the folder in which the command is run"
                self._draft.refuse(place, f"{field}: there is no file {given}; {cure}")
            elif (file := read_file(path)).is_solver:
                self._draft.refuse(place, f"{field}: {given} is a solver, not a net")
            else:
                self._files[given] = file
        return self._files[given]

    def _solver_nets(self, solver: Block) -> dict[str, NetInState]:
        draft, given = self._draft, [field for field in _TRAINING_NETS if solver.has(field)]
        draft.refuse_unknown(solver, deep=False)
        has_steps = solver.has("max_iter") or self._overrides(r"train(\.steps)?\s*=")
        if self._wish.training and not (has_steps or any(solver.unknown(deep=False))):
            problem = "there is no max_iter, so nothing would be trained"
            draft.refuse(solver.place(), f"{problem}; add it, or --set train.steps=N")
        draft.refuse_unknown(solver.train_state, *solver.test_state)
        if len(given) != 1:
            place = solver.place(given[1] if given else "")
            draft.refuse(place, f"give exactly one of {', '.join(_TRAINING_NETS)}")
            draft.check()
        main = self._named(solver, given[0])
        files = [
            self._named(solver, field, index)
            for field in ("test_net_param", "test_net")
            for index in range(min(len(getattr(solver, field)), MAX_TEST_NETS + 1))
        ]
        counts, states = solver.test_iter, solver.test_state
        if given[0] in ("net", "net_param"):  # Such a net also serves each test that has none of its own.
            files += [main] * (len(counts) - len(files))
        if len(counts) != len(files) or len(counts) > MAX_TEST_NETS or min(counts, default=0) < 0:
            cure = f"give one test_iter for each test net, and at most {MAX_TEST_NETS}"
            draft.refuse(solver.place("test_iter"), cure)
        elif len(states) not in (0, len(files)):
            draft.refuse(solver.place("test_state"), "give one test_state for each test_iter, or none")
        rows = zip(files[:MAX_TEST_NETS], [*states, *[None] * len(files)], counts, strict=False)
        tests = [self._use(file, "TEST", state, count) for file, state, count in rows if file and count > 0]
        if main is None:
            draft.check()
        assert main is not None
        train = self._use(main, "TRAIN", solver.train_state)
        return {TRAIN: train, **dict(zip(_test_names(train, tests), tests, strict=True))}

    def _overrides(self, pattern: str) -> bool:
        return any(re.match(pattern, text.lstrip()) for text in self._wish.overrides)

    def _put_model(self, nets: dict[str, CaffeNet]) -> dict[str, Any]:
        """Puts the `model` section. Returns the fields of `OpenedJob` that the nets tell."""
        draft, tested = self._draft, nets.get(TEST, nets[TRAIN])
        layers = _merge({phase: net.built.made for phase, net in nets.items()})
        draft.put(("model", "layers"), [made.options for made in layers])
        for index, made in enumerate(layers):
            draft.mark(("model", "layers", index), made.place)
        if all(made.options["type"] == "accuracy" for made in layers if _is_score(made.options)):
            draft.put(("model", "loss"), "none")
        every = [made.options for net in nets.values() for made in net.built.made]
        read = {*tested.outputs, *(name for options in every for name in options["inputs"])}
        unused = [own["name"] for own in every if own["name"] not in read and not _is_score(own)]
        for key, names in (("outputs", tested.outputs), ("unused", unused)):
            if names:
                draft.put(("model", key), list(dict.fromkeys(names)))
        nets = {TRAIN: nets[TRAIN], TEST: tested} | nets
        known: dict[str, Any] = {"batches": {phase: net.built.batch for phase, net in nets.items()}}
        if all(given for net in nets.values() for given in net.data.inputs.values()):
            known["inputs"] = {phase: net.data.inputs for phase, net in nets.items()}
            known["tops"] = lambda phase, batch: nets[phase].table(batch)
        return known

    def _put_data(self, nets: dict[str, CaffeNet], uses: dict[str, NetInState], inputs: Any) -> None:
        """Puts the `data` section or, for a net that no files fill, the test net's `inputs`, if known."""
        draft, solver, train = self._draft, self._solver, nets[TRAIN].built
        draft.put(("train", "batch"), train.batch * train.iter_size, train.batch_place)
        if train.iter_size > 1:
            draft.put(("train", "micro_batch"), train.batch)
        draft.put(("train", "shuffle"), nets[TRAIN].data.shuffle)
        draft.put(("train", "wrap"), True)
        if solver and len(nets) > 1:
            solver.ignore("test_interval", "test_initialization")
        if any(net.data.stated for net in nets.values()):
            if inputs:
                draft.put(("model", "inputs"), {name: list(given.shape) for name, given in inputs.items()})
            return
        for phase, net in nets.items():
            source, key = net.data.source, ("data", *set_key(phase))
            draft.put(key, dict(source) if phase == TRAIN else for_test(source, nets[TRAIN].data.source))
            if phase != TRAIN:
                draft.put((*key, "batch"), net.built.batch, net.built.batch_place)
            if phase != TRAIN and solver:
                draft.put((*key, "samples"), uses[phase].test_iter * net.built.batch)
            for inner, place in net.data.places.items():
                draft.mark((*key, *inner), place)
        if solver and len(nets) > 1:
            draft.put(("train", "test_every"), solver.test_interval, solver.place("test_interval"))
            draft.put(("train", "test_at_start"), solver.test_initialization and solver.test_interval > 0)
            if len(nets) > 2:
                draft.put(("train", "display", "tests"), list(nets)[1:])

    def _note_idle_fields(self, uses: dict[str, NetInState]) -> None:
        """Adds a notice for each field that nothing has read. Caffe ignores those too."""
        idle: dict[str, list[FileLine]] = {}
        layers = [layer.block for use in uses.values() for layer in use.layers]
        if self._solver:
            self._solver.ignore("net_param", "train_net_param", "test_net_param", "train_state", "test_state")
        found = [*(self._solver.unread() if self._solver else ()), *(f for b in layers for f in b.unread())]
        for place, name in dict.fromkeys(found):
            idle.setdefault(name, []).append(place)
        for name, places in idle.items():
            more = f", nor in {len(places) - 1} more places" if len(places) > 1 else ""
            self._draft.notice(places[0], f"{name} has no effect here{more}")


def _is_score(options: dict[str, Any]) -> bool:
    return issubclass(LAYERS[options["type"]], Score)


def _merge(nets: dict[str, list[Made]]) -> list[Made]:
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
        if not _is_score(options):
            previous |= dict.fromkeys(phases, options["name"])
        result.append(Made(options, made.place))
    return result


def _has_blobs(path: Path, layers: list[CaffeLayer]) -> bool:
    try:
        return any(read_weights(path, (layer.name for layer in layers)).values())
    except Malformed as error:
        raise InputError(f"{path} {error}") from None


def _test_names(train: NetInState, tests: list[NetInState]) -> Iterator[str]:
    """Yields a phase's name for each test net.

    `test` is the first that does not read the training data, and the others are called after their stages.
    """
    main = next((index for index, use in enumerate(tests) if use.sources != train.sources), 0)
    taken = {TRAIN, TEST}
    for index, use in enumerate(tests):
        name = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(use.state.stages))[:60]
        name = TEST if index == main else name if name[:1].isalpha() and name not in taken else f"test{index}"
        while index != main and name in taken:
            name += "_"
        taken.add(name)
        yield name
