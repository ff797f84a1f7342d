import gzip
import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from pscluster.worker.training.sample_order import BatchOrder
from tests.harness import Process
from tests.worker.torch.compare import PATIENCE, gap, losses_of, random_llama

EXAMPLES = Path(__file__).parents[3] / "examples"
PLAIN = Path(__file__).with_name("example_plain.py")


def test_the_mnist_example_learns(device, launch, script_job, shared_data):
    job = script_job(
        EXAMPLES / "mnist_cnn.py", [shared_data / "mnist"], device, preload=False, train={"steps": 100}
    )
    assert launch(job).wait().result["metrics"]["test_accuracy"] > 0.94


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_distilgpt2_follows_one_process_with_uneven_token_counts(device, launch, script_job, shared_data):
    transformers = pytest.importorskip("transformers")
    name, text = "distilbert/distilgpt2", shared_data / "tinyshakespeare" / "input.txt"
    steps, batch, tokens = 20, 7, 32
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device).eval()
    job = script_job(
        EXAMPLES / "finetune_gpt2.py",
        [text, "--tokens", tokens, "--no-dropout"],
        device,
        train={"steps": steps, "batch": batch},
        cluster={"workers": 3, "servers": 2, "start_timeout": 600},
        checkpoint={"every": 0},
    )
    run = launch(job).wait(seconds=1000)

    paragraphs = [part + "\n\n" for part in text.read_text().split("\n\n") if part.strip()]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)
    order, expected, lengths = BatchOrder(len(paragraphs), batch, 0), [], set()
    for step in range(steps):
        texts = [paragraphs[index] for index in order.indices(step)]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=tokens, return_tensors="pt").to(
            device
        )
        lengths.update(inputs["attention_mask"].sum(1).tolist())
        loss = model(
            **inputs, labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        expected.append(loss.item())

    assert len(lengths) > 10
    found = [json.loads(line)["loss"] for line in (run.out / "metrics.jsonl").read_text().splitlines()]
    exported = load_file(run.out / "model.safetensors", device)
    gaps = {key: (exported[key] - value).abs().max().item() for key, value in model.state_dict().items()}
    print(f"losses differ by {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.1e}", end="; ")
    print(f"weights by {max(gaps.values()):.1e}, in {max(gaps, key=gaps.get)}")
    assert found == pytest.approx(expected, abs=1e-4)
    assert max(gaps.values()) < 1e-4
    model.load_state_dict(exported, strict=True)


@pytest.fixture
def plain(device, tmp_path, started):
    """`plain(script, args)` runs an example as one plain PyTorch process, and returns what that computed."""

    def run(script, args, reverse=False):
        folder = tmp_path / f"plain-{len(started)}"
        folder.mkdir()
        argv = [sys.executable, PLAIN, *(["--reversed"] if reverse else []), EXAMPLES / script, *args]
        environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if device == "cpu" else {}
        started.append(Process(argv, folder, environment))
        started[-1].wait(seconds=PATIENCE)
        figures = json.loads((folder / "figures.json").read_text())
        return SimpleNamespace(folder=folder, weights=load_file(folder / "model.safetensors"), **figures)

    return run


@pytest.mark.slow
@pytest.mark.timeout(3 * PATIENCE)
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "random"])
def test_the_lora_example_gives_the_plain_adapter_through_faults(
    name, plain, disturbed, shared_data, tmp_path
):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    name = random_llama(tmp_path / "llama") if name == "random" else name
    try:
        base = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    speeches = (shared_data / "tinyshakespeare" / "input.txt").read_text().split("\n\n")[:53]
    rows = [dict(zip(("prompt", "completion"), speech.split("\n", 1), strict=True)) for speech in speeches]
    (tmp_path / "speeches.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # An epoch has 8 steps, and its last batch is short.
    args = [tmp_path / "speeches.jsonl", "--model", name, "--batch", 7, "--tokens", 16, "--no-dropout"]
    expected = plain("lora.py", args)
    run = disturbed(EXAMPLES / "lora.py", args, kill=3, interrupt=11)

    adapter = expected.folder / "adapter" / "adapter_model.safetensors"
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", torch_device="cpu")
    weights = gap(peft.get_peft_model_state_dict(loaded), load_file(adapter))
    print(f"the adapters differ by {weights:.1e}")
    assert weights < 1e-5
    assert losses_of(run) == pytest.approx(expected.losses, abs=1e-4)
    assert min(own.abs().max() for own in load_file(adapter).values()) > 5e-4, "a tensor has not trained"
    assert gap(load_file(run.out / "model.safetensors"), expected.weights) < 1e-5

    # A checkpoint has the adapter and AdamW's two moments of it, and nothing else in the run is large.
    size, checkpoints = adapter.stat().st_size, list((run.out / "checkpoints").glob("step-*"))
    assert len(checkpoints) >= 2  # The end of the first loop is saved too, unless the second begins sooner.
    for folder in checkpoints:
        assert (folder / "model.safetensors").stat().st_size == pytest.approx(size, rel=0.05)
        assert sum(path.stat().st_size for path in folder.iterdir()) < 3.2 * size + 1e5
    assert (
        sum(path.stat().st_size for path in run.out.rglob("*") if path.is_file())
        < (3.2 * len(checkpoints) + 1.6) * size + 5e5
    )


@pytest.mark.slow
@pytest.mark.timeout(3 * PATIENCE)
def test_the_muon_example_follows_one_process_through_faults(plain, disturbed, shared_data, monkeypatch):
    """Muon orthogonalises in bf16, which magnifies the rounding of a gradient's sum.

    Plain runs that differ only in the order within each batch end 3e-4 apart in the root mean square of their
    weights, up to 8e-3 in single weights, and up to 4e-4 in a loss. A run that loses two samples of one batch
    ends 1e-3 off in the root mean square and 4e-3 in a loss, so the limits lie between those figures.
    """
    pytest.importorskip("datasets")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Otherwise `load_dataset` reports its use to the hub.
    text = shared_data / "tinyshakespeare" / "input.txt"
    args = [text, "--steps", 24, "--batch", 7, "--context", 32, "--width", 64, "--layers", 2]
    expected = plain("muon_gpt.py", args)
    reordered = plain("muon_gpt.py", args, reverse=True)
    run = disturbed(EXAMPLES / "muon_gpt.py", args, kill=5, interrupt=15)

    for name, weights, losses in [
        ("a reordered plain run", reordered.weights, reordered.losses),
        ("the job", load_file(run.out / "model.safetensors"), losses_of(run)),
    ]:
        differences = torch.cat([(weights[key] - own).flatten() for key, own in expected.weights.items()])
        spread = differences.square().mean().sqrt()
        print(
            f"{name} is {spread:.1e} off in the root mean square, and {differences.abs().max():.1e} at most"
        )
        assert spread < 6e-4, name
        assert losses == pytest.approx(expected.losses, abs=1.5e-3), name
    assert expected.losses[-1] < expected.losses[0] - 1


def write_digits(folder, mnist):
    """Writes some of MNIST's zeros, ones and twos as folders of images.

    Half of the validation set has wrong labels, so its loss soon rises as the model becomes sure.
    """
    images = gzip.decompress((mnist / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((mnist / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
    numbers = (number for number, label in enumerate(labels) if label < 3)
    for part, count, shift in [("train", 40, 0), ("val", 13, 0), ("val", 12, 1)]:
        for number in itertools.islice(numbers, count):
            path = folder / part / str((labels[number] + shift) % 3) / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.frombytes("L", (28, 28), images[784 * number : 784 * (number + 1)]).save(path)


@pytest.mark.slow
@pytest.mark.timeout(3 * PATIENCE)
def test_the_timm_example_keeps_the_plain_best_average_through_faults(
    plain, disturbed, shared_data, tmp_path
):
    timm = pytest.importorskip("timm")
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=3)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    write_digits(tmp_path / "digits", shared_data / "mnist")
    # An epoch has 4 steps, and its last batch is short.
    args = [tmp_path / "digits", "--epochs", 5, "--batch", 11, "--size", 32, "--loaders", 1, "--no-aug"]
    expected = plain("timm_finetune.py", args)
    scores = [figures["val_loss"] for figures in expected.logged]
    assert min(scores[:3]) < min(scores[3:]), "a resume that forgets the best score would go unnoticed"
    run = disturbed(EXAMPLES / "timm_finetune.py", args, kill=5, interrupt=13)

    best = load_file(tmp_path / "best.safetensors")
    average = gap(best, load_file(expected.folder / "best.safetensors"))
    weights = gap(load_file(run.out / "model.safetensors"), expected.weights)
    print(f"the best averages differ by {average:.1e}, and the weights by {weights:.1e}")
    assert average < 1e-5 and weights < 1e-5
    assert losses_of(run) == pytest.approx(expected.losses, abs=1e-4)
    last = expected.logged[-1]
    assert {name: run.result["metrics"][name] for name in last} == pytest.approx(last, abs=1e-4)
    model.load_state_dict(best, strict=True)
