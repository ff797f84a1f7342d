"""One phase's input layers as a data set."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pscluster.common.errors import Key
from pscluster.worker.compat.singa.report import ImportReport
from pscluster.worker.compat.singa.topology import Topology
from pscluster.worker.data.samples.form import DATA, LABEL, Input
from pscluster.worker.proto.text import Block

INPUT_TYPES = ("kRecordInput", "kCSVInput", "kCharRNN")
_BACKENDS = {"kRecordInput": {"kvfile": "kvfile", "lmdb": "lmdb"}, "kCSVInput": {"textfile": "csv"}}


class InputLayer(NamedTuple):
    """An input layer, as it is or through a kImagePreprocess."""

    layer: Block
    preprocess: Block | None = None

    @property
    def is_text(self) -> bool:
        return bool(self.layer.type == "kCharRNN")

    @property
    def conf(self) -> Any:
        return self.layer.char_rnn_conf if self.is_text else self.layer.store_conf

    @property
    def crop(self) -> int:
        return self.preprocess.rgbimage_conf.cropsize if self.preprocess else 0

    @property
    def shape(self) -> list[int]:
        """Returns a sample's shape as the net gets it, or an empty list if the file does not say."""
        shape = [self.conf.unroll_len] if self.is_text else self.conf.shape
        return [*(shape[:-2] or [1]), self.crop, self.crop] if self.crop and shape else shape


class Feeds:
    """Names the feeds of one phase as layers read them, and makes a data set of them.

    The first is `data`. Others are read row by row beside it.
    """

    def __init__(self, report: ImportReport, topology: Topology, *, training: bool) -> None:
        self._report, self._topology, self._training = report, topology, training
        self.names: dict[InputLayer, str] = {}

    def features(self, feed: InputLayer) -> str:
        return self.names.setdefault(feed, f"input{len(self.names) + 1}" if self.names else DATA)

    def labels(self, feed: InputLayer) -> str:
        name = self.features(next((known for known in self.names if known.layer is feed.layer), feed))
        return LABEL if name == DATA else f"{name}_label"

    @property
    def shapes(self) -> dict[str, list[int]] | None:
        shapes = {name: feed.shape for feed, name in self.names.items()}
        return shapes if shapes and all(shape and min(shape) > 0 for shape in shapes.values()) else None

    def inputs(self, assumed: Mapping[str, Sequence[int]]) -> dict[str, Input]:
        """Returns the inputs and their labels, or nothing unless the file or `assumed` tells every shape."""
        inputs = {}
        for feed, name in self.names.items():
            if not (shape := tuple(feed.shape or assumed.get(name, ()))):
                return {}
            inputs[name] = Input(shape, feed.is_text)
            inputs[self.labels(feed)] = Input(shape if feed.is_text else (1,), integer=True)
        return inputs

    def batch(self, partition_dim: int) -> int:
        """Returns the number of samples that a worker group takes at once."""
        sizes = {feed: self._batch(feed, partition_dim) for feed in self.names}
        first = next(iter(sizes.values()), 1)
        for feed, size in sizes.items():
            if size != first:
                why = f"another input layer of this phase has a batch of {first}; make them equal"
                self._report.refuse(feed.conf.place("batchsize"), why)
        return first

    def source(self, key: Key, batch: int) -> dict[str, Any]:
        """Returns the set's keys.

        Every key is stated, since a test set would otherwise take the training set's.
        """
        main, *others = self.names
        source = self._source(main, key, batch)
        if others:
            source["extra"] = {
                self.names[feed]: self._source(feed, (*key, "extra", self.names[feed]), batch)
                for feed in others
            }
        skips = {0 if feed.is_text else feed.conf.random_skip for feed in self.names}
        for feed in others:
            if feed.is_text or main.is_text:
                self._report.refuse(feed.layer.place(), "a kCharRNN must be its phase's only input layer")
        if (most := max(skips)) > 0:
            source["start"] = random.Random(most).randint(0, most)  # The same in every run, for --resume.
        return source

    def _batch(self, feed: InputLayer, partition_dim: int) -> int:
        conf, workers = feed.conf, self._topology.group_size if self._training else 1
        sizes, place = [conf.batchsize] if feed.is_text else conf.batchsize or [1], conf.place("batchsize")
        if min(sizes) < 1 or (self._training and len(sizes) not in (1, workers)):
            why = f"give one `batchsize` above 0, or one for each of the group's {workers} workers"
            self._report.refuse(place, why)
        elif len(sizes) > 1 and len(set(sizes)) > 1 and self._training:
            why = "shares of the batch follow the workers' measured speed, and every sample weighs the same"
            self._report.notice(place, why)
        elif len(sizes) == 1 and sizes[0] < workers:
            self._report.refuse(
                place, f"a batch of {sizes[0]} cannot be shared by {workers} workers; raise it"
            )
        elif len(sizes) == 1 and sizes[0] % workers:
            own = feed.layer.partition_dim
            if (own if feed.layer.has("partition_dim") else partition_dim) == 0:
                sizes = [sizes[0] // workers * workers]
                self._report.notice(
                    place, f"{workers} workers take equal parts, so a batch has {sizes[0]} samples"
                )
        return max(sum(sizes), 1)

    def _source(self, feed: InputLayer, key: Key, batch: int) -> dict[str, Any]:
        conf, report = feed.conf, self._report
        report.mark(key, feed.layer.place())
        source = {"path": report.required(conf, "path")}
        fields = {"path": "path"}
        if feed.is_text:
            fields |= {"vocabulary": "vocab_path", "window": "unroll_len"}
            source |= {
                "format": "text",
                "vocabulary": report.required(conf, "vocab_path"),
                "encoding": "bytes",
            }
            source |= {"window": conf.unroll_len, "streams": batch}
        else:
            conf.ignore("prefetching")
            fields |= {"shape": "shape", "delimiter": "separator"}
            source |= self._format(feed) | {"shape": conf.shape or None} | self._preparation(feed)
            for name in ("mean", "std"):
                fields[name] = field = f"{name}_file" if conf.has(f"{name}_file") else f"{name}_value"
                source[name] = getattr(conf, field) if conf.has(field) else None
        for name, field in fields.items():
            report.mark((*key, name), conf.place(field))
        if feed.preprocess:
            report.mark((*key, "crop"), feed.preprocess.rgbimage_conf.place("cropsize"))
        return source

    def _format(self, feed: InputLayer) -> dict[str, Any]:
        conf, backends = feed.conf, _BACKENDS[feed.layer.type]
        kind = backends.get(conf.backend or next(iter(backends)))
        if kind is None:
            why = f"{feed.layer.type} cannot read the backend {conf.backend!r} here"
            self._report.refuse(
                conf.place("backend"), f"{why}; use {' or '.join(backends)}, which ps-data makes"
            )
        if kind != "csv":
            conf.ignore("has_label")
            return {"format": kind}
        label = 0 if conf.has_label else None
        return {
            "format": kind,
            "label": label,
            "header": False,
            "delimiter": conf.separator or ",",
            "decimal": ".",
        }

    def _preparation(self, feed: InputLayer) -> dict[str, Any]:
        if feed.preprocess is None:
            return {"scale": 1, "crop": None}
        conf = feed.preprocess.rgbimage_conf
        corner = ("random" if self._training else "top_left") if feed.crop else None
        mirror = conf.mirror and self._training
        return {"scale": conf.scale, "crop": feed.crop or None, "corner": corner, "mirror": mirror or None}
