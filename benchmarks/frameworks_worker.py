"""LoRA on a Llama of 1.2G random values, in one framework: frameworks_worker.py FRAMEWORK WAY FOLDER SIZE.

WAY is `plain`, `torchrun`, or the number of pscluster's workers. After its first steps the script waits for
the file `go` in FOLDER, so that many can start at once and then have the GPU one at a time.
"""

import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import peft
import torch
import transformers

import pscluster

framework, way, folder, size = sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4]
WARM, STEPS = 3, 60
ours, device = way.isdigit(), "cuda" if torch.cuda.is_available() else "cpu"
batch, tokens = 4 * int(way) if ours else 4, 512 if size == "full" else 4
if way == "torchrun":  # The two share one GPU, so each must believe that it has a host to itself.
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=os.environ["RANK"])

sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
if size == "small":
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 16, "vocab_size": 64}
config = transformers.LlamaConfig(
    **sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True
)
torch.manual_seed(0)
with torch.device(device):
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
rows = torch.randint(config.vocab_size, ((WARM + STEPS) * (4 if way in ("plain", "1") else 8), tokens))
data = [{"input_ids": row, "labels": row} for row in rows]
ends = []


def note_step():
    ends.append(time.perf_counter())
    if len(ends) == WARM:
        torch.cuda.empty_cache()
        (folder / f"ready-{os.getpid()}").touch()
        while not (folder / "go").exists():
            time.sleep(0.05)
    if len(ends) == WARM + STEPS - 1:
        seconds = statistics.median(later - earlier for earlier, later in pairwise(ends[WARM + 5 :]))
        (folder / f"seconds-{os.getpid()}").write_bytes(b"%f\n" % seconds)  # Only the chief may write text.


def with_trainer():
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            note_step()

    settings = {"bf16": True, "use_cpu": device == "cpu", "num_train_epochs": 1, "save_strategy": "no"}
    if way == "torchrun":
        settings |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=batch, disable_tqdm=True, **settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
    (pscluster.transformers.distribute(trainer) if ours else trainer).train()


def new_optimizer():
    return torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 5e-5, fused=True)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, inputs):
            loss = self.model(**inputs).loss
            self.log("train_loss", loss)
            return loss

        def on_train_batch_end(self, *_):
            note_step()

        def configure_optimizers(self):
            return torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 5e-5)

    settings = {"strategy": pscluster.lightning.Strategy()} if ours else {}
    if way == "torchrun":
        settings = {
            "strategy": lightning.pytorch.strategies.DDPStrategy(process_group_backend="gloo"),
            "num_nodes": 2,
        }
    settings |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 1}
    trainer = lightning.Trainer(max_epochs=1, precision="bf16-mixed", gradient_clip_val=1.0, **settings)
    trainer.fit(Module(), torch.utils.data.DataLoader(data, batch))


def with_accelerate():
    import accelerate

    handlers = [accelerate.InitProcessGroupKwargs(backend="gloo")] if way == "torchrun" else []
    kind = pscluster.accelerate.Accelerator if ours else accelerate.Accelerator
    accelerator = kind(mixed_precision="bf16", cpu=device == "cpu", kwargs_handlers=handlers)
    prepared, optimizer, loader = accelerator.prepare(
        model, new_optimizer(), torch.utils.data.DataLoader(data, batch)
    )
    for inputs in loader:
        accelerator.backward(prepared(**inputs).loss)
        accelerator.clip_grad_norm_(prepared.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        note_step()


{"trainer": with_trainer, "lightning": with_lightning, "accelerate": with_accelerate}[framework]()
