import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pscluster.worker.training.sample_order import BatchOrder

EXAMPLES = Path(__file__).parents[3] / "examples"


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
