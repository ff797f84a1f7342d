"""Fine-tunes a language model from Hugging Face on the paragraphs of a text file. It needs `transformers`.

Alone:        python examples/finetune_gpt2.py input.txt
On a cluster: ps-launch examples/finetune_gpt2.py --set cluster.workers=2 -- /path/to/input.txt
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pscluster.torch as ps

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--tokens", type=int, default=128, help="a longer paragraph is cut off there")
parser.add_argument("--no-dropout", action="store_true", help="makes the result independent of the split")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
model.train(not options.no_dropout)
paragraphs = [
    part + "\n\n" for part in options.text.read_text(encoding="utf-8").split("\n\n") if part.strip()
]


def collate(texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=options.tokens, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)

job = ps.join(model, optimizer, scheduler=scheduler, clip_norm=1.0)
for batch in job.batches(paragraphs, batch=16, epochs=1, collate_fn=collate):
    loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
    loss.backward()
    # The loss is a mean over predicted tokens, of which each worker has another number.
    job.step(loss=loss, weight=(batch["labels"][:, 1:] != -100).sum())

if job.is_chief:
    prompt = tokenizer(paragraphs[0].splitlines()[0], return_tensors="pt").to(device)
    sample = model.eval().generate(
        **prompt, max_new_tokens=40, do_sample=True, pad_token_id=tokenizer.eos_token_id
    )
    print(tokenizer.decode(sample[0]))
