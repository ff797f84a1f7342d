"""Makes a loop and its reader from the arguments of `job.batches`, and refuses those that make no sense."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import ENDLESS
from pscluster.common.spec.job import MAX_BATCH, TrainSpec
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.data.grouping import Grouping
from pscluster.worker.torch.data.loader import PassReader, ScriptLoader, subset_checksum
from pscluster.worker.torch.data.loops import DataLoop, DatasetLoop, SamplerDraws, SamplerLoop
from pscluster.worker.torch.data.samples import SeededSamples
from pscluster.worker.torch.data.stream import StreamLoop, StreamReader

FROM_A_LOADER = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)
_REFUSED = {
    "batch_size": "use batch=, which counts the samples of all workers together",
    "sampler": "make a DataLoader with it, and pass that",
    "batch_sampler": "make a DataLoader with it, and pass that",
    "in_order": "batches must come in order; remove it",
}


def is_stream(dataset: Any) -> bool:
    kind = type(dataset)
    return isinstance(dataset, IterableDataset) or not (
        hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    )


def loader_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """Returns how a script's DataLoader reads, apart from its order."""
    if loader.batch_sampler is None:
        raise InputError(
            "the DataLoader has batch_size=None, and a finished batch cannot be split among workers; "
            "let the dataset give single samples, and give the DataLoader their number"
        )
    options = {name: getattr(loader, name) for name in FROM_A_LOADER if getattr(loader, name)}
    return options | ({} if loader.collate_fn is default_collate else {"collate_fn": loader.collate_fn})


def _check_items(train: TrainSpec, *, streams: bool, batched: bool, has_options: bool) -> None:
    """Nothing in a stream's items shows whether they are samples or batches, so the script must say."""
    has_size = "batch" in train.model_fields_set
    if batched and (has_size or has_options or not streams):
        raise InputError(
            "batched=True is for a stream that gives finished batches; remove batch, drop_last and a "
            "DataLoader's options, or let the data give single samples"
        )
    if streams and not (batched or has_size):
        raise InputError(
            "if the stream gives single samples, pass job.batches(..., batch=...); if it gives whole "
            "batches, pass batched=True"
        )


class LoopMaker:
    """Owns what outlasts one loop: the samplers' generators, and what is known of the last dataset's."""

    def __init__(self, participant: Participant) -> None:
        self._participant = participant
        self.draws = SamplerDraws()
        self._samples: SeededSamples | None = None
        self._first_batch: int | None = None

    def make(
        self,
        data: Any,
        settings: dict[str, Any],
        options: dict[str, Any],
        grouping: Grouping,
        *,
        drop_last: bool,
        batched: bool,
    ) -> tuple[DataLoop, PassReader]:
        """`settings` are keys of the job's `train` section, and `options` are a DataLoader's."""
        for name in options.keys() & _REFUSED.keys():
            raise InputError(f"job.batches does not take {name}: {_REFUSED[name]}")
        participant, loader = self._participant, data if isinstance(data, DataLoader) else None
        repeats = settings["steps"] is not None and settings["epochs"] is None
        if loader is not None:
            for name in [
                *options,
                *(["drop_last"] if drop_last else ()),
                *(["batch"] if settings["batch"] else ()),
            ]:
                raise InputError(f"job.batches takes no {name} with a DataLoader; give it to the DataLoader")
            if loader.batch_sampler is None and isinstance(loader.dataset, IterableDataset):
                batched, loader = True, None  # The DataLoader is itself the stream.
        if loader is not None:
            data, options, drop_last = loader.dataset, loader_options(loader), loader.drop_last
            settings = settings | {"batch": getattr(loader.batch_sampler, "batch_size", None)}
        train = participant.train(**settings)
        streams = is_stream(data) and (loader is None or isinstance(data, IterableDataset))
        if streams and not isinstance(data, Iterable):
            raise InputError(
                f"job.batches takes a DataLoader, a Dataset or a stream, not a {type(data).__name__}"
            )
        _check_items(train, streams=streams, batched=batched, has_options=bool(options or drop_last))
        if loader is not None or streams:
            train = self._with_own_order(train, settings, "stream" if streams else "DataLoader")
        loop: DataLoop
        if streams:
            loop = StreamLoop(data, train, options, grouping, drop_last=drop_last, batched=batched)
        elif loader is not None:
            loop = SamplerLoop(loader, train, self.draws, grouping, repeats=repeats)
        elif not len(data):
            raise InputError("the dataset is empty")
        else:
            loop = DatasetLoop(len(data), train, drop_last=drop_last)
        loop.subset = subset_checksum(data)
        self._check_mode(loop, streams)
        self._first_batch = self._first_batch or train.batch
        stride = (
            train.batch if isinstance(loop, DatasetLoop) and train.batch == self._first_batch else MAX_BATCH
        )
        micro_batch = self._micro_batch(train)
        if isinstance(loop, StreamLoop):
            return loop, StreamReader(participant, loop, micro_batch, stride, options)
        if not (self._samples and self._samples.reads(data, train.seed, options)):
            self._samples = SeededSamples(data, train.seed, options)
        return loop, ScriptLoader(participant, self._samples, micro_batch, stride, options)

    def _with_own_order(self, train: TrainSpec, settings: dict[str, Any], kind: str) -> TrainSpec:
        """The job's `steps` and `epochs` limit the whole job, and do not lengthen a pass."""
        if "shuffle" in train.model_fields_set:
            raise InputError(f"a {kind} has its own order, so shuffle does not apply to it; remove that")
        return train.model_copy(update={"steps": settings["steps"], "epochs": settings["epochs"]})

    def _check_mode(self, loop: DataLoop, streams: bool) -> None:
        mode = self._participant.sync.kind
        if not mode.shares_steps and (streams or loop.length == ENDLESS):
            raise InputError(
                f"{mode.name} mode deals out batches ahead, so it needs a dataset with a length, and no "
                "stream; set sync.mode to sync"
            )
        if mode.has_periods and loop.train.pieces:
            raise InputError("pieces does not apply in local mode, where each worker takes its own steps")

    def _micro_batch(self, train: TrainSpec) -> int | None:
        if train.pieces and train.micro_batch:
            raise InputError(
                "each of the pieces is one pass, so remove micro_batch; for smaller passes, raise pieces"
            )
        return min(filter(None, (train.micro_batch, self._participant.welcome.micro_batch)), default=None)
