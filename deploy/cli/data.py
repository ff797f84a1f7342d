"""`ps-data`"""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pscluster.common.errors import InputError
from pscluster.deploy.cli import run
from pscluster.deploy.stop_signals import interrupt_on_stop_signals
from pscluster.worker.tools.terminal import plain

SUMMARY = """Make an LMDB, a kvfile or a mean file. Nothing that exists is replaced.

Exit status: 0, 2 for bad input, or 130 if interrupted; a file appears only when it is complete.
"""


Color = StrEnum("Color", ["bgr", "rgb", "gray"])
Encoding = StrEnum("Encoding", ["jpg", "png"])
RecordKind = StrEnum("RecordKind", ["caffe", "singa"])

_WHAT = "An idx, npy or HDF5 file, a folder or list of images, an LMDB or a kvfile"
Out = Annotated[Path, typer.Argument(metavar="OUT", help="What to make.")]
Sources = Annotated[
    list[Path], typer.Argument(metavar="SOURCE...", help=f"{_WHAT}; or CIFAR-10's binary batches.")
]
Labels = Annotated[Path | None, typer.Option(metavar="FILE", help="The labels of an idx or npy file.")]
Root = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where a list's names start; by default its folder.")
]
Resize = Annotated[str | None, typer.Option(metavar="SIZE", help="Resize images to 256 or to HEIGHTxWIDTH.")]
Channels = Annotated[Color | None, typer.Option(help="Of decoded images: bgr for Caffe's files, else rgb.")]
Shuffle = Annotated[bool, typer.Option("--shuffle", help="Store the samples in a random order.")]
Seed = Annotated[
    int | None, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Of --shuffle; by default 0.")
]


def _size(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX,]([0-9]{1,9}))?", text.strip())):
        raise InputError(f"--resize takes a side such as 256, or HEIGHTxWIDTH, and not {text[:40]!r}")
    return [int(match[1]), int(match[2] or match[1])]


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A counter on a terminal; elsewhere a line every half minute."""
    terminal, shown = sys.stderr.isatty(), time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > (0.2 if terminal else 30):
            shown = time.monotonic()
            print(
                f"{done:,} of {total:,} samples", end="\r" if terminal else "\n", file=sys.stderr, flush=True
            )

    try:
        yield show
    finally:
        print("\x1b[K" if terminal else "", end="", file=sys.stderr)


def _store(
    kind: str,
    out: Path,
    sources: list[Path],
    options: tuple[Path | None, Path | None, list[int] | None, Color | None],
    shuffle: bool,
    seed: int | None,
    encode: Encoding | None = None,
) -> None:
    from pscluster.worker.data.formats import write
    from pscluster.worker.data.formats.pictures import IndexedField, is_decoded
    from pscluster.worker.data.samples.form import DATA, LABEL
    from pscluster.worker.tools import data_convert

    if seed is not None and not shuffle:
        raise InputError("--seed is for --shuffle; add that, or drop it")
    write.refuse_existing(out)
    caffe = kind == "lmdb"
    table = data_convert.open_samples(
        sources, data_convert.ReadOptions(*options), "bgr" if caffe else "rgb", encodes=bool(encode)
    )
    with _progress() as progress:
        entries = data_convert.entries(
            table, "caffe" if caffe else "singa", encode, (seed or 0) if shuffle else None, progress
        )
        count = (write.write_lmdb if caffe else write.write_kvfile)(out, entries)
    field, classes = table.fields[DATA], table.known.classes
    shape = "differing sizes" if field.unlike else " x ".join(map(str, field.shape))
    notes = [] if LABEL in table.fields else ["there were no labels, so all are 0"]
    if encode and field.shape[0] == 3 and len(field.shape) == 3 and not is_decoded(field):
        order = options[3] or ("bgr" if isinstance(field, IndexedField) else "rgb")
        notes.append(f"the channels were taken as {order}, so a job gets them back with `color: {order}`")
    if classes:
        notes.append(
            f"labels 0 to {len(classes) - 1} are the classes in sorted order, {classes[0]} to {classes[-1]}"
        )
    print(plain("; ".join([f"{out}: {count:,} samples of {shape}", *notes])))


def lmdb(
    out: Out,
    sources: Sources,
    labels: Labels = None,
    root: Root = None,
    resize: Resize = None,
    color: Channels = None,
    shuffle: Shuffle = False,
    seed: Seed = None,
    encode: Annotated[Encoding | None, typer.Option(help="Store image files, and not raw pixels.")] = None,
) -> None:
    """Make an LMDB of Caffe's records."""
    _store("lmdb", out, sources, (labels, root, _size(resize), color), shuffle, seed, encode)


def kvfile(
    out: Out,
    sources: Sources,
    labels: Labels = None,
    root: Root = None,
    resize: Resize = None,
    color: Channels = None,
    shuffle: Shuffle = False,
    seed: Seed = None,
) -> None:
    """Make a kvfile of SINGA's records."""
    _store("kvfile", out, sources, (labels, root, _size(resize), color), shuffle, seed)


def mean(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help=f"{_WHAT}.")],
    out: Annotated[
        Path | None,
        typer.Argument(metavar="[OUT]", help="Ends in .binaryproto (Caffe), .bin (SINGA) or .npy."),
    ] = None,
    root: Root = None,
    resize: Resize = None,
    color: Channels = None,
    records: Annotated[
        RecordKind | None, typer.Option(help="Whose records an LMDB or a kvfile holds.")
    ] = None,
) -> None:
    """Print the mean of each channel, and write the mean sample to OUT."""
    from pscluster.worker.data.formats import write
    from pscluster.worker.data.samples.form import DATA
    from pscluster.worker.tools import data_convert

    for_caffe = out is not None and write.mean_format(out) == "binaryproto"
    if out:
        write.refuse_existing(out)
    how = data_convert.ReadOptions(None, root, _size(resize), color, records)
    field = data_convert.open_samples([source], how, "bgr" if for_caffe else "rgb").fields[DATA]
    with _progress() as progress:
        values = data_convert.mean_of(field, progress)
    if out:
        write.write_mean(out, values)
        what = (
            "each channel, since their sizes differ" if field.unlike else " x ".join(map(str, values.shape))
        )
        print(plain(f"{out}: the mean of {field.rows:,} samples, of {what}"))
    channels = values.mean(axis=(1, 2)) if values.ndim == 3 and len(values) <= 16 else [values.mean()]
    print(f"mean: [{', '.join(f'{value:.6g}' for value in channels)}]")


def main() -> None:
    interrupt_on_stop_signals()
    run({"lmdb": lmdb, "kvfile": kvfile, "mean": mean}, SUMMARY)


if __name__ == "__main__":
    main()
