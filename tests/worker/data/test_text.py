import gzip
from pathlib import Path

import pytest

from pscluster.common.spec.data import DataSpec
from pscluster.worker.data.inspect import inspect_data
from tests.worker.data.conftest import everything, objection, sets_of

TEXT = "one\ntwo\nthrée\nfour\n"


def text(content=TEXT, name="a.txt", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return {"path": name, "window": 4, **options}


def windows(train, name="data", **others):
    characters = inspect_data(DataSpec(train=train, **others)).class_names
    sets = sets_of(train, **others).values()
    return [["".join(characters[i] for i in row) for row in everything(data, name)] for data in sets]


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
    ],
    ids=["clean", "windows", "utf-16", "gzip"],
)
def test_windows_and_the_characters_after(content):
    assert windows(text(content)) == [["one\n", "two\n", "thré", "e\nfo"]]
    assert windows(text(content), "label") == [["ne\nt", "wo\nt", "hrée", "\nfou"]]


def test_an_encoding_is_never_guessed():
    assert "a.txt is not valid UTF-8 text in line 3" in objection(text(TEXT.encode("cp1252")))
    assert windows(text(TEXT.encode("cp1252"), encoding="cp1252")) == windows(text())


def test_a_holdout_is_the_end():
    assert windows(text(stride=3), holdout=0.3) == [["one\n", "\ntwo", "o\nth"], ["\nfou"]]


def test_singas_layout():
    Path("v.txt").write_bytes(bytes(range(255, -1, -1)))
    source = text(bytes(range(31)), streams=3, vocabulary="v.txt", encoding="bytes")
    # Rows start 10 apart. A third window would take the last row beyond the text.
    assert (255 - everything(sets_of(source)["train"])[:, 0]).tolist() == [0, 10, 20, 4, 14, 24]


def test_faults():
    assert "b.txt:3: 'z' is not in the vocabulary" in objection(text(), test=text("one\n\ntwoz", "b.txt"))
    assert "too few" in objection(text(window=19))
    assert "`encoding: bytes`" in objection(text(b"abcdefg\0\0"))
    assert "unpack it first" in objection(text(gzip.compress(b"a" * 20_000_000, 1)))
    assert "has 'o' twice" in objection(text(vocabulary="a.txt"))
