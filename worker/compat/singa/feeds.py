"""One phase's input layers as a data set."""

import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pscluster.common.errors import Key
from pscluster.worker.compat.singa.checks import SingaDraft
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


@dataclass
class Feeds:
    """Names the feeds of one phase as layers read them, and makes a data set of them.

    The first is `data`. Others are read row by row beside it.
    """

    _draft: SingaDraft
    _topology: Topology
    _training: bool
    names: dict[InputLayer, str] = field(default_factory=dict)

    def features(self, feed: InputLayer) -> str:
        return self.names.setdefault(feed, f"input{len(self.names) + 1}" if self.names else DATA)

    def labels(self, feed: InputLayer) -> str:
        name = self.features(next((known for known in self.names if known.layer is feed.layer), feed))
        return LABEL if name == DATA else f"{name}_label"

    @property
    def shapes(self) -> dict[str, list[int]] | None:
        shapes = {name: feed.shape for feed, name in self.names.items()}
        return shapes if shapes and all(shape and min(shape) > 0 for shape in shapes.values()) else None

    def inputs(self, assumed: tuple[int, ...] | None) -> dict[str, Input]:
        """Returns the inputs and their labels, or nothing if a shape is unknown. `assumed` is `data`'s."""
        inputs = {}
        for feed, name in self.names.items():
            if not (shape := tuple(feed.shape) or (assumed if name == DATA else None)):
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
                self._draft.refuse(feed.conf.place("batchsize"), why)
        return first

    def source(self, key: Key, batch: int) -> dict[str, Any]:
        """Returns the set's keys. All are stated, or else a test set would take the training set's."""
        main, *others = self.names
        source = self._source(main, key, batch)
        for feed in others:
            name = self.names[feed]
            source.setdefault("extra", {})[name] = self._source(feed, (*key, "extra", name), batch)
            if feed.is_text or main.is_text:
                self._draft.refuse(feed.layer.place(), "a kCharRNN must be its phase's only input layer")
        skips = {0 if feed.is_text else feed.conf.random_skip for feed in self.names}
        if (most := max(skips)) > 0:
            source["start"] = random.Random(most).randint(0, most)  # The same in every run, for --resume.
        return source

    def _batch(self, feed: InputLayer, partition_dim: int) -> int:
        conf, workers = feed.conf, self._topology.group_size if self._training else 1
        sizes, place = [conf.batchsize] if feed.is_text else conf.batchsize or [1], conf.place("batchsize")
        if min(sizes) < 1 or (self._training and len(sizes) not in (1, workers)):
            why = f"give one `batchsize` above 0, or one for each of the group's {workers} workers"
            self._draft.refuse(place, why)
        elif len(sizes) > 1 and len(set(sizes)) > 1 and self._training:
            why = "shares of the batch follow the workers' measured speed, and every sample weighs the same"
            self._draft.notice(place, why)
        elif len(sizes) == 1 and sizes[0] < workers:
            self._draft.refuse(
                place, f"a batch of {sizes[0]} cannot be shared by {workers} workers; raise it"
            )
        elif len(sizes) == 1 and sizes[0] % workers and feed.layer.get("partition_dim", partition_dim) == 0:
            sizes = [sizes[0] // workers * workers]
            self._draft.notice(
                place, f"{workers} workers take equal parts, so a batch has {sizes[0]} samples"
            )
        return max(sum(sizes), 1)

    def _source(self, feed: InputLayer, key: Key, batch: int) -> dict[str, Any]:
        conf, draft = feed.conf, self._draft
        draft.mark(key, feed.layer.place())
        source = {"path": draft.required(conf, "path")}
        fields = {"path": "path"}
        if feed.is_text:
            fields |= {"vocabulary": "vocab_path", "window": "unroll_len"}
            source |= {"format": "text", "vocabulary": draft.required(conf, "vocab_path")}
            source |= {"encoding": "bytes", "window": conf.unroll_len, "streams": batch}
        else:
            conf.ignore("prefetching")
            fields |= {"shape": "shape", "delimiter": "separator"}
            source |= self._format(feed) | {"shape": conf.shape or None} | self._preparation(feed)
            for name in ("mean", "std"):
                fields[name] = f"{name}_file" if conf.has(f"{name}_file") else f"{name}_value"
                source[name] = conf.get(fields[name])
        for name, theirs in fields.items():
            draft.mark((*key, name), conf.place(theirs))
        if feed.preprocess:
            draft.mark((*key, "crop"), feed.preprocess.rgbimage_conf.place("cropsize"))
        return source

    def _format(self, feed: InputLayer) -> dict[str, Any]:
        conf, backends = feed.conf, _BACKENDS[feed.layer.type]
        kind = backends.get(conf.backend or next(iter(backends)))
        if kind is None:
            why = f"{feed.layer.type} cannot read the backend {conf.backend!r} here"
            self._draft.refuse(
                conf.place("backend"), f"{why}; use {' or '.join(backends)}, which ps-data makes"
            )
        if kind != "csv":
            conf.ignore("has_label")
            return {"format": kind}
        label, delimiter = 0 if conf.has_label else None, conf.separator or ","
        return {"format": kind, "label": label, "header": False, "delimiter": delimiter, "decimal": "."}

    def _preparation(self, feed: InputLayer) -> dict[str, Any]:
        if feed.preprocess is None:
            return {"scale": 1, "crop": None}
        conf = feed.preprocess.rgbimage_conf
        corner = ("random" if self._training else "top_left") if feed.crop else None
        mirror = conf.mirror and self._training
        return {"scale": conf.scale, "crop": feed.crop or None, "corner": corner, "mirror": mirror or None}
