"""Inputs and options that could give a wrong prediction, or have no effect."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.numpy import save_file

TESTS = Path(__file__).parents[3]
DENSE = {"type": "dense", "name": "fc", "units": 3, "bias": False}


@pytest.fixture
def predict(ps_model):
    """By default with a net that gives its three inputs back. Returns the values, or the message."""

    def run(*words, status=0, data=None, weights=None, **model):
        job = {"model": {"layers": [DENSE]} | ({} if data else {"inputs": [3]}) | model}
        Path("net.yaml").write_text(yaml.safe_dump(job | ({"data": {"train": data}} if data else {})))
        save_file(weights or {"fc.weight": np.eye(3, dtype=np.float32)}, "w.safetensors")
        ran = ps_model(
            "predict", "net.yaml", "--weights", "w.safetensors", "-o", "y.npy", *words, status=status
        )
        return ran.err if status else np.load("y.npy")

    np.save("x.npy", [[1.0, 2, 3]])
    return run


@pytest.mark.parametrize("wrong", [7, -1, 2.5])
def test_indexes_are_checked(predict, wrong):
    np.save("x.npy", [[0, 1, 6], [0, wrong, 6]])
    layers = [{"type": "embedding", "name": "e", "vocabulary": 7, "units": 2}]
    table = {"e.weight": np.ones((7, 2), np.float32)}
    assert f"row 1 (counting from 0): {wrong} is" in predict(
        "x.npy", layers=layers, loss="none", weights=table, status=2
    )


@pytest.mark.parametrize("content", ["10,20,30,0\n", "10,20,30\n"])
def test_columns_keep_the_jobs_order_without_the_label(predict, content):
    Path("train.csv").write_text("1,5,3,0\n4,2,6,1\n")
    Path("new.csv").write_text(content)
    data = {"path": "train.csv", "label": 3, "columns": [2, 0, 1]}
    assert predict("new.csv", data=data).tolist() == [[30, 10, 20]]


@pytest.mark.parametrize(
    ("content", "cure"),
    [
        ("é,b,c\n10,20,30\n".encode("cp1252"), "encoding=cp1252"),
        (b"Rows,1,\n10,20,30\n", "skip=1"),
        (b"0,1,2\n10,20,30\n", "header=true"),
        (b"10,000;20;30\n", "decimal=,"),
        (b"10,20,30\n#1,2,3\n", "comments=true"),
    ],
)
def test_the_cure_for_an_ambiguous_input_is_an_option(predict, content, cure):
    Path("new.csv").write_bytes(content)
    assert f"`--read {cure}`" in predict("new.csv", status=2)
    assert predict("new.csv", "--read", cure).tolist() == [[10, 20, 30]]


def test_read_is_checked(predict):
    Path("new.csv").write_text("10,20,30\n")
    assert "did you mean 'skip'?" in predict("new.csv", "--read", "skips=1", status=2)
    assert "--read skip=x: expected a whole number" in predict("new.csv", "--read", "skip=x", status=2)
    assert "drop it" in predict("x.npy", "--read", "skip=1", status=2)


def test_a_table_of_one_column_keeps_all_its_rows(predict):
    Path("new.csv").write_text("size\n1\n2\n")
    weights = {"fc.weight": np.ones((3, 1), np.float32)}
    assert predict("new.csv", inputs=[1], weights=weights)[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("output", ["y.csv", "y.tsv"])
def test_no_name_is_written_as_a_formula(ps_model, output):
    names = ["=1+1", "@SUM(A1)", "-2+3", "+A1", "'=1+1", "-1", "+", "<=50K"]
    written = ["'=1+1", "'@SUM(A1)", "'-2+3", "'+A1", "''=1+1", "-1", "+", "<=50K"]
    Path("names.txt").write_text("\n".join(names))
    Image.new("L", (8, 1)).save("=a.png")
    layer = {"type": "dense", "name": "-fc", "units": 8}
    Path("net.yaml").write_text(yaml.safe_dump({"model": {"inputs": [1, 1, 8], "layers": [layer]}}))
    bias = -np.arange(1, 9, dtype=np.float32)
    save_file({"-fc.weight": np.eye(8, dtype=np.float32), "-fc.bias": bias}, "w.safetensors")

    def table(*words):
        ps_model("predict", "net.yaml", "=a.png", "--weights", "w.safetensors", "-o", output, *words)
        with open(output, newline="") as file:
            return list(csv.reader(file, delimiter="," if output == "y.csv" else "\t"))

    assert table("--labels", "names.txt") == [
        ["input", "class", *(f"'-fc_{name}" for name in names)],
        ["'=a.png", "'=1+1", *map(str, bias)],
    ]
    assert table("--labels", "names.txt", "--top", 8)[1][1::2] == written


def test_a_table_without_its_header_is_told_the_columns(predict, caplog):
    Path("train.csv").write_text("a,b,c,y\n1,5,3,0\n4,2,6,1\n")
    data = {"path": "train.csv", "label": "y", "columns": ["c", "a", "b"]}
    Path("new.csv").write_text("10,20,30,0\n")
    assert "3 inputs: c, a, b" in predict("new.csv", data=data, status=2)
    Path("new.csv").write_text("10,20,30\n")
    assert predict("new.csv", data=data).tolist() == [[10, 20, 30]]
    assert "in this order: c, a, b" in caplog.text


def test_short_rows_are_not_joined_into_one_sample(predict):
    np.save("x.npy", np.ones((3, 1)))
    assert "the model takes [3]" in predict("x.npy", status=2)
    np.save("x.npy", np.ones(3))
    assert predict("x.npy").shape == (1, 3)


def test_probabilities_are_those_of_the_loss(predict):
    chances = predict("x.npy", "--probabilities", loss="sigmoid_cross_entropy")
    np.testing.assert_allclose(chances, 1 / (1 + np.exp([[-1.0, -2, -3]])), rtol=1e-6)
    assert "drop --softmax" in predict("x.npy", "--softmax", loss="mse", status=2)
    layers = [DENSE, {"type": "reshape", "shape": [3, 1]}, {"type": "softmax_cross_entropy", "axis": 1}]
    chances = predict("x.npy", "--softmax", layers=layers)
    np.testing.assert_allclose(chances.ravel(), np.exp([1, 2, 3]) / np.exp([1, 2, 3]).sum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x.npy", "--color", "bgr"], "--color is for image files"),
        (["x.npy", "--root", "."], "--root is for a list"),
        (["-i", "a.png", "b.png", "-i", "c.png"], "order is not clear"),
        (["w.safetensors"], "does not tell its format"),
    ],
)
def test_what_would_have_no_effect_is_refused(predict, words, message):
    assert message in predict(*words, status=2)


def test_a_list_may_be_a_csv_file_with_its_root_elsewhere(predict):
    Path("photos").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.array([[10], [20], [30]], np.uint8)).save("photos/a.png", exif=exif)
    Image.fromarray(np.ones((1, 3), np.float32)).save("photos/b.tif")
    Path("list.csv").write_text("a.png,1\n")
    assert predict("list.csv", "--root", "photos", inputs=[1, 1, 3]).tolist() == [[30, 20, 10]]
    assert "32-bit pixels" in predict("photos/b.tif", inputs=[1, 1, 3], status=2)


@pytest.fixture
def copied_run(ps_model, tmp_path):
    """Only the three files that matter. It standardises the height 170 to the root of 1.5."""
    Path("run").mkdir()
    shutil.copy(TESTS / "formats/data-1.json", "run/data.json")
    save_file({"fc.weight": np.eye(2, dtype=np.float32)}, "run/model.safetensors")
    data = {"train": {"path": str(tmp_path / "gone.csv"), "label": "kind", "standardize": True}}
    for name in ("job.yaml", "run/job.yaml"):
        Path(name).write_text(yaml.safe_dump({"model": {"layers": [DENSE | {"units": 2}]}, "data": data}))
    Path("new.csv").write_text("age,height,kind\n30,170,tall\n")


@pytest.mark.parametrize(
    "words",
    [
        ["run"],
        ["-model", "run"],
        ["job.yaml", "--weights", "run"],
        ["run", "--set", "data.train.path=new.csv"],
    ],
)
def test_weights_keep_the_statistics_of_their_run(ps_model, copied_run, words):
    ps_model("predict", *words, "-i", "new.csv", "-o", "y.npy")
    assert np.load("y.npy")[0] == pytest.approx([0, 1.5**0.5])


def test_a_runs_mistaken_uses_are_named(ps_model, copied_run):
    assert "drop --shape" in ps_model("predict", "run", "new.csv", "--shape", 3, status=2).err
    assert "add --weights" in ps_model("test", "run/model.safetensors", status=2).err
    assert "would be lost" in ps_model("time", "run", "--trace", "run/data.json", status=2).err
    np.save("x.npy", np.ones((2, 5)))
    np.save("y.npy", [0, 1])
    other = "data.test={inputs: x.npy, labels: y.npy}"
    assert "was trained on [2]" in ps_model("test", "run", "--set", other, status=2).err


def test_a_folder_of_logs_does_not_make_a_run(ps_model, trained):
    Path("logs").mkdir()
    job = yaml.safe_load(Path(trained.job).read_text())
    job["model"]["weights"] = "w.safetensors"
    Path("job.yaml").write_text(yaml.safe_dump(job))
    assert ps_model("test", "job.yaml", "--json").json["samples"] == 101
