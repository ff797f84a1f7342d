import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.harness import Process, command

TESTS = Path(__file__).parents[3]


def softmax(logits):
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_predictions_and_scores_are_numpys(ps_model, trained, device, request):
    if device != "cpu":
        request.getfixturevalue("gpu")
    given = [trained.job, "--weights", trained.weights, "--device", device]
    ps_model("predict", *given, "--input", "x.npy", "--output", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), trained.logits, atol=1e-4)
    found = ps_model("test", *given, "--json").json
    assert (found["samples"], found["correct"]) == (101, (trained.logits.argmax(1) == trained.y).sum())
    loss = -np.log(softmax(trained.logits)[np.arange(101), trained.y]).mean()
    assert found["loss"] == found["metrics"]["test_loss"] == pytest.approx(loss, rel=1e-5)


def test_tables_go_in_and_out_with_no_loss_of_digits(ps_model, trained, tmp_path):
    np.savetxt("x.csv", trained.x, delimiter=",")
    (tmp_path / "names.txt").write_bytes("\ufeffant\r\nb, e\r\nçat\r\ndog\r\n\r\n".encode())
    given = ["predict", trained.job, "--weights", trained.weights]
    ps_model(*given, "-i", "x.npy", "-o", "p.npy", "--softmax")
    ps_model(*given, "-i", "x.csv", "-o", "p.csv", "--softmax", "--labels", "names.txt")
    header, *rows = rows_of("p.csv")
    assert header == ["class", "fc2_ant", "fc2_b, e", "fc2_çat", "fc2_dog"]
    assert [row[0] for row in rows] == [header[1 + best][4:] for best in trained.logits.argmax(1)]
    np.testing.assert_array_equal(np.array([row[1:] for row in rows], np.float32), np.load("p.npy"))
    np.testing.assert_allclose(np.load("p.npy"), softmax(trained.logits), atol=1e-5)


def test_images_get_their_five_best_classes(ps_model, tmp_path):
    random = np.random.default_rng(0)
    pixels, mean = random.integers(0, 256, (2, 6, 6, 3), np.uint8), random.uniform(0, 200, (3, 6, 6))
    weight = random.normal(0, 0.1, (7, 48)).astype(np.float32)
    for name, image in zip("ab", pixels, strict=True):
        Image.fromarray(image).save(f"{name}.png")
    np.save("mean.npy", mean)
    save_file({"fc.weight": weight}, "w.safetensors")
    (tmp_path / "names.txt").write_text("\n".join("pqrstuv"))
    layers = [{"type": "dense", "name": "fc", "units": 7, "bias": False}, {"type": "softmax"}]
    (tmp_path / "net.yaml").write_text(
        yaml.safe_dump({"model": {"inputs": [3, 4, 4], "layers": layers, "loss": "none"}})
    )
    words = ["predict", "net.yaml", "--weights", "w.safetensors", "--mean", "mean.npy", "--scale", 0.01]
    words += ["--labels", "names.txt", "--input", "b.png", "a.png"]

    x = (pixels.transpose(0, 3, 1, 2) - mean)[::-1, :, 1:5, 1:5] * 0.01
    expected = softmax(x.reshape(2, -1) @ weight.T)
    for entry, name, row in zip(ps_model(*words, "--json").json["predictions"], "ba", expected, strict=True):
        assert entry["input"] == f"{name}.png"
        assert [one["class"] for one in entry["top"]] == ["pqrstuv"[i] for i in np.argsort(-row)[:5]]
        assert [one["probability"] for one in entry["top"]] == pytest.approx(np.sort(row)[:1:-1], abs=1e-5)
    lines = ps_model(*words).out.splitlines()
    assert lines[:2] == ["b.png", f"  {expected[0].max():.4f}  {'pqrstuv'[expected[0].argmax()]}"]


def test_a_runs_folder_needs_no_training_data(ps_model, launch, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal([1000, -5], [100, 0.01], (60, 2))
    rows = [f"{a},{'tall' if a > 1000 else 'short'},{b}" for a, b in x]
    (tmp_path / "people.csv").write_text("\n".join(["height,kind,other", *rows]))
    job = {
        "model": {"layers": [{"type": "dense", "name": "fc", "units": 2}]},
        "data": {"train": {"path": "people.csv", "label": "kind", "standardize": True}},
        "train": {"steps": 20},
        "cluster": {"gpus": "none"},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    run = launch("job.yaml").wait()
    (tmp_path / "people.csv").unlink()
    moved = shutil.move(run.out, tmp_path / "moved")
    (tmp_path / "new.csv").write_text("other;height\n-5,01;1250,5\n-4,99;700\n")

    ps_model("predict", moved, "--input", "new.csv", "--output", "y.csv")

    weights, standard = (
        load_file(moved / "model.safetensors"),
        ([[1250.5, -5.01], [700, -4.99]] - x.mean(0)) / x.std(0),
    )
    logits = standard @ weights["fc.weight"].T + weights["fc.bias"]
    header, *rows = rows_of("y.csv")
    assert header == ["class", "fc_short", "fc_tall"]
    assert [row[0] for row in rows] == [["short", "tall"][best] for best in logits.argmax(1)]
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), logits, atol=1e-4)


def test_a_stored_description_of_the_data_still_opens(ps_model, tmp_path):
    (tmp_path / "run/logs").mkdir(parents=True)
    shutil.copy(TESTS / "formats/data-1.json", "run/data.json")
    save_file({"fc.weight": np.eye(2, dtype=np.float32)}, "run/model.safetensors")
    job = {
        "model": {"layers": [{"type": "dense", "name": "fc", "units": 2, "bias": False}]},
        "data": {"train": {"path": "gone.csv", "label": "kind", "standardize": True}},
    }
    (tmp_path / "run/job.yaml").write_text(yaml.safe_dump(job))
    (tmp_path / "new.csv").write_text("age,height\n30,170\n")
    ps_model("predict", "run", "--input", "new.csv", "--output", "y.csv")
    best, *values = rows_of("y.csv")[1]
    assert best == "tall" and [*map(float, values)] == pytest.approx([0, 1.5**0.5])


@pytest.mark.slow
def test_workers_get_the_plugins(ps_model, trained, tmp_path):
    model = {
        "plugins": str(TESTS / "worker/engine/swish.py"),
        "loss": "none",
        "layers": [{"type": "swish", "name": "s"}],
    }
    (tmp_path / "net.yaml").write_text(yaml.safe_dump({"model": model | {"inputs": [96]}}))
    save_file({"s.beta": np.ones(1, np.float32)}, "s.safetensors")
    words = [
        "predict",
        "net.yaml",
        "--weights",
        "s.safetensors",
        "-i",
        "x.npy",
        "-o",
        "z.npy",
        "--workers",
        2,
    ]
    Process([*command("model"), *words], tmp_path).wait()
    np.testing.assert_allclose(np.load(tmp_path / "z.npy"), trained.x / (1 + np.exp(-trained.x)), atol=1e-5)


@pytest.fixture
def speller(tmp_path):
    """After a it writes b, after b c, and after c an a three times as often as a b."""
    (tmp_path / "text.txt").write_text("abc" * 9)
    odds = np.log(np.array([[1e-9, 1, 1e-9], [1e-9, 1e-9, 1], [3, 1, 1e-9]], np.float32))
    save_file({"next.weight": odds}, tmp_path / "w.safetensors")
    layers = [{"type": "embedding", "name": "next", "vocabulary": 3, "units": 3}]
    job = {
        "model": {"layers": layers, "weights": "w.safetensors"},
        "data": {"train": {"path": "text.txt", "window": 4}},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))


def test_text_follows_the_prompt_the_seed_and_the_temperature(ps_model, speller):
    def draw(*words):
        return ps_model("predict", "job.yaml", "--device", "cpu", "--json", *words).json["text"]

    assert draw("--prompt", "ccccccb", "--length", 7, "--temperature", 0) == "ccccccbcabcabc"
    assert draw("--seed", 1) == draw("--seed", 1) != draw("--seed", 2)
    for temperature, chance in ((1, 3 / 4), (0.5, 9 / 10)):
        text = draw("--length", 1500, "--temperature", temperature)
        assert text.count("ca") / text.count("c") == pytest.approx(chance, abs=0.05)
    assert "'z'" in ps_model("predict", "job.yaml", "--prompt", "az", status=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict job.yaml -i x.npy", "name them with --weights"),
        ("predict job.yaml --weights none.bin -i x.npy", "--weights none.bin: there is no such file"),
        (
            "predict job.yaml --weights part.safetensors -i x.npy -o z.npy",
            "has no fc1.weight, fc1.bias, fc2.weight",
        ),
        ("predict job.yaml --weights w.safetensors", "--input FILE"),
        ("predict job.yaml --weights w.safetensors -i y.npy -o z.npy", "the model takes [96]"),
        ("predict job.yaml --weights w.safetensors -i x.npy -o y.npy", "would be lost"),
        ("predict job.yaml --weights w.safetensors -i x.npy -o z.txt", "must end in .npy"),
        ("predict job.yaml --weights w.safetensors -i x.npy -o no/z.npy", "cannot write no/z.npy"),
        ("predict job.yaml --weights w.safetensors -i x.npy --layer fc3", "did you mean"),
        ("predict job.yaml --weights w.safetensors -i x.npy --labels job.yaml", "the model has 4 classes"),
        ("predict job.yaml --weights w.safetensors -i x.npy --seed 0", "--seed cannot be used"),
        ("test job.yaml --weights x.npy", "x.npy"),
        ("test job.yaml --weights w.safetensors --set data.test=null", "has no test set"),
        ("test job.yaml --weights w.safetensors --phase train", "the test sets are test"),
        ("test job.yaml --weights w.safetensors --ssh ssh", "--ssh needs --hosts"),
        ("time job.yaml --workers 2", "without --trace"),
        ("time job.yaml --device tpu", "write cpu"),
        ("memory job.yaml --limit much", "such as 16GiB"),
        ("memory job.yaml --shape 3x0", "one sample's sizes"),
        ("memory job.yaml --set data.train.inputs=gone.npy --set data.test=null", "--shape"),
        ("memory", "name one model"),
        ("convert job.yaml -o job.yaml", "--force"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(ps_model, trained, tmp_path, words, message):
    save_file({"fc2.bias": np.zeros(4, np.float32)}, "part.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in ps_model(*words.split(), status=2).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
