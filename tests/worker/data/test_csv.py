import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from pscluster.common.spec.data import DataSpec
from pscluster.common.spec.load import load_job
from pscluster.worker.data.formats.csv import labels, table
from pscluster.worker.data.formats.csv import text as csv_text
from pscluster.worker.data.inspect import inspect_data
from tests.worker.data.conftest import objection, read, refusal, sets_of

HEADER = "größe,cost,kind\n"
BODY = "1.5,1200,tea\n-0.25,30,café\n3,45000.5,tea\n"
CLEAN = HEADER + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
X = [[1.5, 1200], [-0.25, 30], [3, 45000.5]]


def source(content, name="a.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return {"path": name, "label": "kind", **options}


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "gzip": gzip.compress(CLEAN.encode()),
    "decimal commas": GERMAN,
    "grouped thousands": GERMAN.replace("1200", "1.200").replace("45000", "45.000"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "quoted decimal commas": "".join('"' + '","'.join(row.split(";")) + '"\n' for row in GERMAN.split()),
    "excel's hint": "sep=;\n" + GERMAN,
    "title": "Drinks, by size\nPrinted 2024\n\n" + CLEAN,
    "padded title": "Drinks;;\n;;\n" + GERMAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "empty columns": "".join(f",{row},,\n" for row in CLEAN.split()),
    "spaces": CLEAN.replace(",", " , "),
    "aligned by spaces": "# " + CLEAN.replace(",", "   "),
    "comments": "# a note\n" * 150 + "# " + CLEAN + "# the end\n",
    "repeated header": CLEAN.replace("\n3,", f"\n{HEADER}3,"),
    "typographic": CLEAN.replace("-", "\u2212").replace("é", "e\u0301").replace("45000", "45\xa0000"),
    "no header": BODY,
    "title and no header": "Drinks\n" + BODY,
    "comments and no header": "# drinks, by size\n# size, cost, kind, and more\n" + BODY + "#end\n",
    "a comment that names the columns": "# größe, cost, kind\n" + CLEAN + "# größe, cost, kind\n",
    "joined with marks": CLEAN.replace("\n3,", f"\n\ufeff{HEADER}3,").encode("utf-8-sig"),
}


@pytest.mark.parametrize("form", SAVED)
def test_csv_as_people_save_it(form):
    for label in [-1] if "no header" in form else [-1, "kind", "Kind"]:
        info, (x, y), _ = read(source(SAVED[form], label=label))
        assert (x.tolist(), y.tolist(), info.class_names) == (X, [1, 0, 1], ("café", "tea"))
        assert info.columns == (() if "no header" in form else ("größe", "cost"))


BAD = [
    (CLEAN.replace("30", ""), {}, "a.csv, row 3, column 'cost': the cell is empty"),
    ("Title\n\n" + CLEAN.replace("30", "n/a"), {}, "a.csv, row 5, column 'cost': 'n/a' is not a number"),
    (CLEAN.replace("30", "inf"), {}, "'inf' is not a number"),
    (CLEAN.replace("30", "3_0"), {}, "'3_0' is not a number"),
    (CLEAN.replace("30", "10²"), {}, "'10²' is not a number"),
    (CLEAN.replace("30", "1e39"), {}, "row 3, value 1: 1e+39 is too large"),
    (CLEAN + "#DIV/0!,#DIV/0!,tea\n", {}, "row 5, column 'größe': '#DIV/0!'"),
    (BODY.replace("1.5", "x"), {"label": 2}, "row 1, column 0 (counting from 0): 'x' is not a number"),
    (CLEAN.replace("30,", ""), {}, "row 3: expected 3 cells, and found 2"),
    (CLEAN.replace("-0.25", "-0,25"), {}, "row 3: 'café' lies outside"),
    (GERMAN.replace("-0,25", "-0.25"), {}, "'-0.25' is not a number where the decimal mark is ','"),
    (CLEAN.replace("café", '"café'), {}, "row 3: a quote"),
    (CLEAN.replace("café", "Tea."), {}, "row 3, column 'kind': 'Tea.' and 'tea' are nearly the same"),
    (CLEAN.replace("café", "NA"), {}, "row 3, column 'kind': 'NA' marks a missing label"),
    (CLEAN.replace("café", ""), {}, "row 3, column 'kind': the label is empty"),
    (CLEAN.replace("tea", "1"), {}, "row 3, column 'kind': 'café' is not a number"),
    (CLEAN + "4.25,46230.5,Total\n", {}, "row 5: 'Total' marks a row of totals"),
    (CLEAN, {"label": "kinds"}, "did you mean 'kind'?"),
    (CLEAN, {"label": 3}, "has no column 3"),
    (CLEAN, {"ignore": [0, 1]}, "no column left"),
    (CLEAN, {"columns": ["kind"]}, "cannot be an input too"),
    (CLEAN, {"classes": ["tea", "cafe"]}, "did you mean 'cafe'?"),
    (CLEAN.replace("cost", "kind"), {}, "2 columns named 'kind'"),
    (BODY, {}, "has no header with a column 'kind'"),
    (BODY + CLEAN, {}, "row 1: '1.5' could begin a title or a sample"),
    (CLEAN + "####,,tea\n", {}, "row 5, column 'größe': '####' is not a number"),
    ('a,note,kind\n1,"big,tea\n2,"small,tea\n', {"ignore": "note"}, "swallows the rows up to row 3"),
    (HEADER + "x,y,tea\n" + BODY, {"label": -1}, "row 2, column 'größe': 'x' is not a number"),
    ("tea\ntea,1,2\nmilk,3,4\n", {"label": 0}, "row 1: expected 3 cells, and found 1"),
    (CLEAN.encode("utf-32"), {}, "UTF-32"),
    ("\n" * 20_000 + CLEAN, {}, "begins with 10,000 blank lines or comments"),
    (HEADER, {}, "holds no samples"),
    ("", {}, "holds no samples"),
    (gzip.compress(CLEAN.encode())[:-12], {}, "truncated"),
    (b"PK\x03\x04rest", {}, "workbook"),
]


@pytest.mark.parametrize(("content", "options", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_fault_is_reported_by_place(content, options, message):
    assert message in refusal(source(content, **options))


@pytest.mark.parametrize(
    ("content", "asked", "answer", "x"),
    [
        ("a;y\n1,234;0\n7;1\n", 'decimal: ","', {"decimal": "."}, [[1234], [7]]),
        ("a;y\n1.500;0\n7;1\n", 'decimal: "."', {"decimal": "."}, [[1.5], [7]]),
        ("0,1,2\n5,6,1\n", "header: true", {"header": True}, [[5, 6]]),
        ("0,1,2\n5,6,1\n", "header: false", {"header": False}, [[0, 1], [5, 6]]),
        (",a,y\n0,5,0\n1,6,1\n", "ignore: [0]", {"ignore": [0]}, [[5], [6]]),
        ("Year,2024\n5,0\n6,1\n", "`skip: 1`", {"skip": 1}, [[5], [6]]),
        ("Drinks,\n5,0\n6,1\n", "`skip: 1`", {"skip": 1}, [[5], [6]]),
        ("5,0\n#7,1\n6,1\n", "`comments: true`", {"comments": True}, [[5], [6]]),
        ("NA,tea\n5,milk\n6,tea\n", "header: true", {"header": True}, [[5], [6]]),
    ],
)
def test_an_ambiguous_file_asks_for_an_option(content, asked, answer, x):
    assert asked in refusal(source(content, label=-1))
    assert read(source(content, label=-1, **answer))[1][0].tolist() == x


def test_the_test_set_follows_the_training_sets_columns_and_classes():
    test = source("kind;cost;größe\ntea;8;0,5\n", "b.csv")
    _, _, (x, y) = read(source(CLEAN), test=test)
    assert (x.tolist(), y.tolist()) == ([[0.5, 8]], [1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("größe,kind\n1,tea\n", "lacks the training set's column 'cost'"),
        ("größe,cost,age,kind\n1,2,3,tea\n", "has a column 'age' that the training set lacks"),
        (
            HEADER + "1,2,beer\n",
            "b.csv, row 2, column 'kind': 'beer' is not one of the training set's classes",
        ),
    ],
)
def test_a_test_set_that_differs_is_refused(content, message):
    assert message in refusal(source(CLEAN), test=source(content, "b.csv"))


def test_class_names_must_suit_the_model():
    assert "`units: 2`" in refusal(source(CLEAN), outputs=1)
    assert "the loss needs numbers" in refusal(source(CLEAN), outputs=1, classification=False)
    assert read(source(CLEAN, classes=["tea", "milk", "café"]))[1][1].tolist() == [0, 2, 0]


def test_several_targets_and_chosen_columns():
    train = source("id,a,b,c\nx,1,2,3\ny,4,5,6\n", label=["c", "a"], columns="b")
    _, (x, y), _ = read(train, outputs=2, classification=False)
    assert (x.tolist(), y.tolist(), y.dtype) == ([[2], [5]], [[3, 1], [6, 4]], np.float32)


def test_a_file_is_parsed_once(monkeypatch):
    parsed, real = [], table.find_layout
    monkeypatch.setattr(
        table, "find_layout", lambda text, *rest: parsed.append(text.path) or real(text, *rest)
    )
    read(source(CLEAN))
    assert parsed == [Path("a.csv")]


def test_the_size_limit_counts_unpacked_bytes(monkeypatch):
    monkeypatch.setattr(csv_text, "MAX_CSV_BYTES", 1 << 20)
    assert "more than 1 MiB" in refusal(source(gzip.compress(b"1,2\n" * 300_000)))


def test_a_line_has_limits(monkeypatch):
    assert "row 2: there are 1,000,001 cells" in refusal(source("a,kind\n" + "1," * 1_000_000))
    monkeypatch.setattr(csv_text, "MAX_LINE", 1 << 20)
    assert "line 2 has more than 1,048,576 characters" in refusal(source("a,kind\n" + "1," * 600_000))


@pytest.mark.parametrize("rows", [80_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_a_table_takes_little_more_memory_than_its_values(rows):
    train = source(gzip.compress(b"1,2,0\n" * rows), label=-1)
    read(source(CLEAN, "b.csv"))  # The imports are not counted.
    tracemalloc.start()
    try:
        assert inspect_data(DataSpec(train=train)).train_samples == rows
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * rows * (3 * 8 + 4)


def test_a_table_that_would_not_fit_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(table, "free_memory", lambda: (50_000_000, 10**9))
    message = refusal(source(gzip.compress(b"1,2,0\n" * 1000 + b"x,y,0\n" * 999_000), label=-1))
    assert "1,000,000 rows of 3 columns, which take 28.0 MB" in message and "npy" in message


def test_a_long_file_keeps_its_values_and_its_places(monkeypatch):
    """It spans several blocks and runs, and has more different labels than are kept as text."""
    monkeypatch.setattr(labels, "_MAX_SPELLINGS", 1000)
    rows = [
        f'{n},"two\r\nlines",{n / 4}\r\n' if n % 700 == 0 else f"{n},é,{n / 4}\r\n" for n in range(30_000)
    ]
    text = "a,note,kind\r\n" + "".join(rows)
    _, (x, y), _ = read(source(text, ignore="note"), outputs=1, classification=False)
    assert (x.ravel().tolist(), (4 * y).ravel().tolist()) == ([*range(30_000)], [*range(30_000)])
    assert "row 30045, column 'kind': 'x'" in refusal(source(text + "1,,x", ignore="note"))
    assert "UTF-8 text in line 30045" in refusal(source(text.encode() + b"1,\xe9,2\n", ignore="note"))


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ("café", "thé")),
        ("cp1251", ("кофе", "чай")),
        ("cp437", ("café", "thé")),
        ("utf-16-le", ("a", "b")),
    ],
)
def test_an_encoding_is_never_guessed(encoding, names):
    content = "a,kind\n1,{}\n2,{}\n".format(*names).encode(encoding)
    assert "`encoding: " in refusal(source(content))
    assert read(source(content, encoding=encoding))[0].class_names == names


WORDS = "red,small,yes\nblue,big,no\nred,big,no\n"
LATE_NUMBERS = "red,many,yes\nblue,few,no\ngreen,3,no\nred,4,yes\n"


@pytest.mark.parametrize(
    ("content", "asked", "answer", "samples"),
    [
        (WORDS, "row 1: this could be the header or a sample", {"header": False}, 3),
        ("colour,size,kind\n" + WORDS, "`header: true`", {"header": True}, 3),
        (LATE_NUMBERS, "`header: false`", {"header": False}, 4),
        ("A1,B1,maybe\n1,2,no\n3,4,yes\n", "`header: false`", {"header": False}, 3),
        (",,Mushrooms\n" + WORDS, "leave it out with `skip: 1`", {"skip": 1, "header": False}, 3),
        (",,maybe\n" + WORDS, "keep it with `skip: 0`", {"skip": 0}, 4),
        ("red,,yes\n" + WORDS, "`header: false`", {"header": False}, 4),
    ],
)
def test_a_first_row_of_categories_is_not_taken_for_a_header(content, asked, answer, samples):
    train = source(content, label=-1, categorical=[0, 1])
    assert asked in objection(train)
    assert len(sets_of(train | answer)["train"]) == samples


def test_the_header_is_the_first_row_of_words_and_not_the_last():
    content = "colour,legs,kind\n" + LATE_NUMBERS
    assert len(sets_of(source(content, label=-1, categorical=[0, 1], header=True))["train"]) == 4
    assert len(sets_of(source(content, categorical=[0, 1]))["train"]) == 4


@pytest.mark.parametrize("above", ["red,small,yes", "pink,tiny,maybe", "red,,", "7,,"])
def test_a_sample_above_the_header_is_not_taken_for_a_title(above):
    train = source(f"{above}\ncolour,size,kind\n{WORDS}", categorical=["colour", "size"])
    assert "row 1" in (message := objection(train)) and "`skip: 1`" in message
    assert len(sets_of(train | {"skip": 1})["train"]) == 3


def test_a_sample_that_begins_like_a_comment_is_not_dropped():
    train = source("code,kind\n#ff0000,red\nnavy,blue\n#00f,blue\n", categorical="code")
    assert "row 2: '#ff0000' could begin a comment or a sample" in objection(train)
    assert [len(sets_of(train | {"comments": given})["train"]) for given in (False, True)] == [3, 1]
    numbered = source("#1,5,tea\n#2,6,milk\n", label=-1, ignore=0)
    assert read(numbered)[1][0].tolist() == [[5], [6]]


def test_a_header_of_numbers_does_not_become_a_sample_of_the_test_set():
    train, test = (source("2020,2022,2030\n1,5,0\n", name, label=-1) for name in ("a.csv", "b.csv"))
    assert "b.csv, row 1: this could be the header" in refusal(train | {"header": True}, test=test)
    assert read(train | {"header": True}, test=test | {"header": True})[2][0].tolist() == [[1, 5]]


def test_the_bundled_digits():
    info = inspect_data(load_job("digits").spec.data)
    assert (info.input_shape, info.train_samples, info.test_samples) == ((64,), 1438, 359)


def test_bodyfat_is_what_numpy_reads(shared_data):
    path = shared_data / "bodyfat/bodyfat.csv"
    expected = np.loadtxt(path, np.float32, delimiter=",", skiprows=1)
    _, (x, y), _ = read({"path": str(path), "label": "Bodyfat"}, outputs=1, classification=False)
    np.testing.assert_array_equal(np.insert(x, [1], y, axis=1), expected)
