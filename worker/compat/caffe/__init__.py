"""Translates a Caffe solver, or a net on its own, into a job."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.data import set_key
from pscluster.worker.compat.caffe.builder import Builder
from pscluster.worker.compat.caffe.merge import is_score, merge
from pscluster.worker.compat.caffe.net import CaffeNet
from pscluster.worker.compat.caffe.reading import CaffeFile, CaffeLayer, NetState, layers_in, read_file
from pscluster.worker.compat.caffe.solver import Solver
from pscluster.worker.compat.caffe.sources import for_test
from pscluster.worker.compat.draft import Draft, Wish
from pscluster.worker.data.samples.form import TEST, TRAIN
from pscluster.worker.proto.binary import Malformed
from pscluster.worker.proto.caffemodel import read_weights
from pscluster.worker.proto.text import Block, Faults

MAX_TEST_NETS = 64
_TRAINING_NETS = ("net", "net_param", "train_net", "train_net_param")


class _NetInState(NamedTuple):
    """A net, with the layers that it has in one state."""

    file: CaffeFile
    state: NetState
    layers: list[CaffeLayer]
    test_iter: int = 0

    @property
    def is_fed(self) -> bool:
        return bool(self.file.block.input) or any(not layer.bottoms for layer in self.layers)

    @property
    def sources(self) -> list[str]:
        blocks = (layer.block for layer in self.layers if not layer.bottoms)
        keys = ("data_param", "image_data_param", "hdf5_data_param")
        return [getattr(block, key).source for block in blocks for key in keys if block.has(key)]


def translate(path: Path, wish: Wish) -> Draft:
    """Returns the job that a Caffe file describes. Raises one InputError with every fault of the files."""
    return _Importer(path, wish).run()


class _Importer:
    """One translation, run by `translate`. It owns the draft, the faults and the files read so far."""

    def __init__(self, path: Path, wish: Wish) -> None:
        self._path, self._wish, self._draft, self._faults = path, wish, Draft(), Faults()
        self._file = read_file(path)
        self._solver = self._file.block if self._file.is_solver else None
        self._files: dict[str, CaffeFile | None] = {}

    def run(self) -> Draft:
        draft, solver = self._draft, self._solver
        draft.raw = {"name": None, "model": {}}
        if solver:
            settings = Solver(solver, draft, self._faults)
            settings.translate()
            draft.settle = functools.partial(settings.settle, tell=self._wish.training)
        uses = self._solver_nets(solver) if solver else self._lone_net()
        nets: dict[str, CaffeNet] = {}
        for phase, use in uses.items():
            trained = nets[TRAIN].built.tensors if TRAIN in nets else {}
            iter_size, seed = (solver.iter_size, max(solver.random_seed, 0)) if solver else (1, 0)
            built = Builder(draft, self._wish, use.state, phase, trained, iter_size, seed)
            nets[phase] = CaffeNet(built, self._faults)
            nets[phase].translate(use.file.block, use.layers)
            self._check_net(use, built)
        seen = [net.built.seen for net in nets.values()]
        if any(seen) and not all(seen) and not (self._wish.training or self._wish.shape):
            return translate(self._path, self._wish._replace(shape=next(filter(None, seen))))
        self._faults.check()
        nets.setdefault(TRAIN, next(iter(nets.values())))
        draft.raw["name"] = next(iter(uses.values())).file.block.name[:255].strip() or None
        self._put_model(nets)
        self._put_data(nets, uses)
        self._note_idle_fields(uses)
        return draft

    def _use(
        self, file: CaffeFile, phase: str, given: Block | None = None, test_iter: int = 0
    ) -> _NetInState:
        state, wish = NetState(phase).merged(file.block.state), self._wish
        state = state.merged(given) if given else state
        if not self._solver:  # Whoever runs a net on its own chooses the phase.
            state = state._replace(phase=phase)
        state = NetState(
            state.phase, state.level if wish.level is None else wish.level, (*state.stages, *wish.stages)
        )
        return _NetInState(
            file, state, layers_in(file.block, state, self._faults, binary=file.binary), test_iter
        )

    def _lone_net(self) -> dict[str, _NetInState]:
        path, file = self._path, self._file
        uses = {TRAIN: self._use(file, "TRAIN"), TEST: self._use(file, "TEST")}
        fed = {phase: use for phase, use in uses.items() if use.is_fed}
        if file.binary and not fed:
            raise InputError(
                f"{path} describes no whole net; name the net or the solver, and give weights to --weights"
            )
        if not (file.block.layer or file.block.layers):
            self._faults.add(file.block.place(), "this is neither a solver nor a net with layers")
            self._faults.check()
        if self._wish.training:
            raise InputError(f"{path} is a net, and training needs a solver; name the one whose `net` it is")
        if file.binary and _has_blobs(path, uses[TRAIN].layers):
            self._draft.put(("model", "weights"), str(path))
        if len(fed) == 1:
            (own,), (other,) = fed, uses.keys() - fed.keys()
            problem = f"in the phase {other.upper()} the net has no data layer, which may need a stage"
            self._draft.notice(f"{problem}; the {own.upper()} net stands in", file.block.place())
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
                self._faults.add(place, f"{field}: there is no file {given}; {cure}")
            elif (file := read_file(path)).is_solver:
                self._faults.add(place, f"{field}: {given} is a solver, not a net")
            else:
                self._files[given] = file
        return self._files[given]

    def _solver_nets(self, solver: Block) -> dict[str, _NetInState]:
        faults, given = self._faults, [field for field in _TRAINING_NETS if solver.has(field)]
        for place, text in solver.unknown(deep=False):
            faults.add(place, text)
        if self._wish.training and not (
            solver.has("max_iter")
            or any(solver.unknown(deep=False))
            or self._overrides(r"train(\.steps)?\s*=")
        ):
            problem = "there is no max_iter, so nothing would be trained"
            faults.add(solver.place(), f"{problem}; add it, or --set train.steps=N")
        for state in (solver.train_state, *solver.test_state):
            faults.add_unknown(state)
        if len(given) != 1:
            faults.add(
                solver.place(given[1] if given else ""), f"give exactly one of {', '.join(_TRAINING_NETS)}"
            )
            faults.check()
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
            faults.add(
                solver.place("test_iter"),
                f"give one test_iter for each test net, and at most {MAX_TEST_NETS}",
            )
        elif len(states) not in (0, len(files)):
            faults.add(solver.place("test_state"), "give one test_state for each test_iter, or none")
        rows = zip(files[:MAX_TEST_NETS], [*states, *[None] * len(files)], counts, strict=False)
        tests = [self._use(file, "TEST", state, count) for file, state, count in rows if file and count > 0]
        if main is None:
            faults.check()
        assert main is not None
        train = self._use(main, "TRAIN", solver.train_state)
        return {TRAIN: train, **dict(zip(_test_names(train, tests), tests, strict=True))}

    def _overrides(self, pattern: str) -> bool:
        return any(re.match(pattern, text.lstrip()) for text in self._wish.overrides)

    def _check_net(self, use: _NetInState, built: Builder) -> None:
        if self._wish.training and not self._overrides(r"data\b"):
            for place, text in built.unfed:
                self._faults.add(place, text)
        if not (built.made or self._faults):
            self._faults.add(
                use.file.block.place(), f"the {use.state.phase} net has no layer that computes anything"
            )

    def _put_model(self, nets: dict[str, CaffeNet]) -> None:
        draft = self._draft
        tested = nets.get(TEST, nets[TRAIN])
        layers = merge({phase: net.built.made for phase, net in nets.items()})
        draft.put(("model", "layers"), [made.options for made in layers], layers[0].place._replace(line=0))
        draft.places |= {("model", "layers", index): made.place for index, made in enumerate(layers)}
        if all(made.options["type"] == "accuracy" for made in layers if is_score(made.options)):
            draft.put(("model", "loss"), "none")
        every = [made.options for net in nets.values() for made in net.built.made]
        read = {*tested.outputs, *(name for options in every for name in options["inputs"])}
        unused = [
            options["name"] for options in every if options["name"] not in read and not is_score(options)
        ]
        for key, names in (("outputs", tested.outputs), ("unused", unused)):
            if names:
                draft.put(("model", key), list(dict.fromkeys(names)))
        nets = {TRAIN: nets[TRAIN], TEST: tested} | nets
        draft.batches = {phase: net.built.batch for phase, net in nets.items()}
        inputs = {phase: {k: v for k, v in net.built.inputs.items() if v} for phase, net in nets.items()}
        if all(len(inputs[phase]) == len(net.built.inputs) for phase, net in nets.items()):
            draft.inputs, draft.tops = inputs, lambda phase, batch: nets[phase].table(batch)

    def _put_data(self, nets: dict[str, CaffeNet], uses: dict[str, _NetInState]) -> None:
        draft, solver, train = self._draft, self._solver, nets[TRAIN].built
        draft.put(("train", "batch"), train.batch * train.iter_size, train.source_places.get(("batch",)))
        if train.iter_size > 1:
            draft.put(("train", "micro_batch"), train.batch)
        draft.raw["train"] |= {"shuffle": train.shuffle, "wrap": True}
        if solver and len(nets) > 1:
            solver.ignore("test_interval", "test_initialization")
        if any(net.built.stated for net in nets.values()):
            if stated := draft.inputs.get(TEST):
                draft.put(("model", "inputs"), {name: list(given.shape) for name, given in stated.items()})
            return
        for phase, net in nets.items():
            source, key = dict(net.built.source or {}), ("data", *set_key(phase))
            if phase != TRAIN:
                source = for_test(source, train.source or {}) | {"batch": net.built.batch}
                source |= {"samples": uses[phase].test_iter * net.built.batch} if solver else {}
            draft.put(key, source)
            draft.places |= {(*key, *inner): place for inner, place in net.built.source_places.items()}
        if solver and len(nets) > 1:
            draft.put(("train", "test_every"), solver.test_interval, solver.place("test_interval"))
            draft.put(("train", "test_at_start"), solver.test_initialization and solver.test_interval > 0)
            if len(nets) > 2:
                draft.put(("train", "display", "tests"), list(nets)[1:])

    def _note_idle_fields(self, uses: dict[str, _NetInState]) -> None:
        """Adds a notice for each field that nothing has read. Caffe ignores those too."""
        idle: dict[str, list[str]] = {}
        layers = [layer.block for use in uses.values() for layer in use.layers]
        if self._solver:
            self._solver.ignore("net_param", "train_net_param", "test_net_param", "train_state", "test_state")
        found = [*(self._solver.unread() if self._solver else ()), *(f for b in layers for f in b.unread())]
        for place, name in dict.fromkeys(found):
            idle.setdefault(name, []).append(str(place))
        for name, places in idle.items():
            more = f", nor in {len(places) - 1} more places" if len(places) > 1 else ""
            self._draft.notice(f"{places[0]}: {name} has no effect here{more}")


def _has_blobs(path: Path, layers: list[CaffeLayer]) -> bool:
    try:
        return any(read_weights(path, (layer.name for layer in layers)).values())
    except Malformed as error:
        raise InputError(f"{path} {error}") from None


def _test_names(train: _NetInState, tests: list[_NetInState]) -> Iterator[str]:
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
