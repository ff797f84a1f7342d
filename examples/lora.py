"""Trains a LoRA adapter for a language model from Hugging Face. It needs `transformers` and `peft`.

Each line of FILE is JSON with a "prompt" and a "completion". `PeftModel.from_pretrained` loads the result.

Alone:        python examples/lora.py FILE
On a cluster: ps-launch examples/lora.py --set cluster.workers=2 -- /path/to/FILE
"""

import argparse
import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, get_scheduler

import pscluster.torch as ps

parser = argparse.ArgumentParser()
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="adapter")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch", type=int, default=16, help="the samples of all workers together")
parser.add_argument("--tokens", type=int, default=256, help="a longer prompt or completion is cut off there")
parser.add_argument("--no-dropout", action="store_true", help="makes the result independent of the split")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear")
model = get_peft_model(base, config).to(device).train(not options.no_dropout)


def encode(prompt, completion):
    """The loss counts only the completion. A label of -100 is ignored, and the collator pads with it."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    asked, answer = tokenizer([prompt, completion + tokenizer.eos_token], add_special_tokens=False).input_ids
    asked, answer = asked[-options.tokens :], answer[: options.tokens]
    return {"input_ids": asked + answer, "labels": [-100] * len(asked) + answer}


with options.file.open(encoding="utf-8") as lines:
    samples = [encode(row["prompt"], row["completion"]) for row in map(json.loads, lines)]
loader = DataLoader(samples, options.batch, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))

steps = options.epochs * len(loader)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)
scheduler = get_scheduler("cosine", optimizer, num_warmup_steps=steps // 10, num_training_steps=steps)

# With export="trained", checkpoints hold the adapter and not the frozen model.
job = ps.join(model, optimizer, scheduler=scheduler, export="trained")
for _ in range(options.epochs):
    for batch in job.batches(loader):
        loss = model(**batch.to(device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        job.step(loss=loss)

if job.is_chief:
    model.save_pretrained(options.out)
