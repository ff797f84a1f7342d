"""Fine-tunes a language model with TRL's SFTTrainer and LoRA. It needs `trl` and `peft`.

Each line of FILE is JSON with a "prompt" and a "completion". `AutoPeftModelForCausalLM` loads the result.

Alone:        python examples/sft_lora.py FILE
On two hosts: ps-launch --hosts hosts.txt examples/sft_lora.py -- /path/on/each/host/FILE
"""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import pscluster.transformers

parser = argparse.ArgumentParser()
parser.add_argument("file")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

torch.manual_seed(0)
config = SFTConfig(
    "checkpoints",
    max_steps=options.steps,
    per_device_train_batch_size=4,  # With the accumulation, a step has 8 samples, on any number of workers.
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    logging_steps=5,
    bf16=torch.cuda.is_available(),
    model_init_kwargs={"dtype": "float32"},
)
trainer = SFTTrainer(
    options.model,
    config,
    train_dataset=load_dataset("json", data_files=options.file, split="train"),
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
)
pscluster.transformers.distribute(trainer).train()
trainer.save_model("adapter")
