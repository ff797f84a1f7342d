"""A script with a Trainer: `trainer_script.py OPTIONS`, which are JSON. With PLAIN set, it lacks our line.

It leaves `events.txt`, `final/` and `figures.json` in its working folder.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import transformers as tf
from packaging.version import Version

options = json.loads(sys.argv[1])
task = options.get("task", "lm")
torch.manual_seed(0)
tokenizer = tf.ByT5Tokenizer()
WORDS, losses = 64, []


def sample(number):
    draws = torch.Generator().manual_seed(number)
    ids = (torch.randint(0, 8, (3 + number * 7 % 13,), generator=draws).cumsum(0) % (WORDS - 3) + 3).tolist()
    labels = {"lm": [-100] * (number % 3) + ids[number % 3 :], "seq2seq": ids[::2]}.get(task, ids[0] % 3)
    return {"input_ids": ids, "labels": labels}


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        is_old = Version(tf.__version__) < Version("5.27")  # Those take no step on a short accumulation.
        return (sample(number + 100 * self.epoch) for number in range(43 if is_old else 38))


class Witness(tf.TrainerCallback):
    """It is written for one process, so it does not ask whether it is the first."""

    def __init__(self):
        self.begun = 0

    def note(self, *words):
        with open("events.txt", "a") as file:
            print(*words, file=file)

    def on_train_begin(self, args, state, control, **_):
        if options.get("header"):
            Path("events.txt").write_text("begun\n")

    def on_epoch_begin(self, args, state, control, **_):
        self.note("epoch", state.global_step)

    def on_step_begin(self, args, state, control, **_):
        self.begun += 1

    def on_step_end(self, args, state, control, **_):
        self.note("step", state.global_step, self.begun)
        if (
            state.global_step == options.get("die")
            and state.is_world_process_zero
            and not Path("died").exists()
        ):
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL) if "PLAIN" not in os.environ else None
        control.should_epoch_stop = state.global_step == options.get("cut")

    def on_log(self, args, state, control, logs, **_):
        losses.extend([logs["loss"]] if "loss" in logs else [])

    def on_evaluate(self, args, state, control, metrics, **_):
        self.note("evaluated", state.global_step, len(losses))
        metrics["eval_score"] = -abs(state.global_step - options.get("best", 0))

    def on_save(self, args, state, control, **_):
        self.note("saved", state.global_step)

    def on_train_end(self, args, state, control, **_):
        self.note("end", state.global_step)


class OwnLoss(tf.Trainer):
    """Like most subclasses, it ignores `num_items_in_batch`."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        weights = torch.tensor([1.0, 2.0, 5.0], device=outputs.logits.device)
        loss = torch.nn.functional.cross_entropy(outputs.logits, inputs["labels"], weights)
        if model.training and options["own_loss"] == "divided":
            loss = loss / self.current_gradient_accumulation_steps + model.classifier.weight.square().sum()
        return (loss, outputs) if return_outputs else loss


def accuracy(prediction):
    guesses = prediction.predictions if task == "seq2seq" else prediction.predictions.argmax(-1)
    return {"sum_of_guesses": int(guesses.sum())}


sizes = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 2, "pad_token_id": 0}
kind, settings, more = tf.Trainer, tf.TrainingArguments, {"compute_metrics": accuracy}
more["data_collator"] = tf.DataCollatorForSeq2Seq(tokenizer)
if task == "lm":
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes))
elif task == "seq2seq":
    sizes = {"vocab_size": WORDS, "d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    model = tf.T5ForConditionalGeneration(tf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))
    kind, settings = tf.Seq2SeqTrainer, tf.Seq2SeqTrainingArguments
else:
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = tf.BertForSequenceClassification(tf.BertConfig(**sizes, **dropout, num_labels=3))
    kind, more["data_collator"] = OwnLoss if options.get("own_loss") else kind, None
if options.get("peft"):
    import peft

    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    )
train = Stream() if options.get("stream") else [sample(number) for number in range(58)]
test = Stream() if options.get("stream") else [sample(number) for number in range(1000, 1021)]
if options.get("sft"):
    import datasets
    import trl

    train, test = datasets.Dataset.from_list(train), datasets.Dataset.from_list(test)
    kind, settings, more = trl.SFTTrainer, trl.SFTConfig, {}

arguments = {"output_dir": "out", "per_device_train_batch_size": 5, "gradient_accumulation_steps": 3}
arguments |= {"num_train_epochs": 4, "learning_rate": 3e-3, "adam_epsilon": 1e-5, "warmup_steps": 2}
arguments |= {"logging_steps": 2, "eval_strategy": "epoch", "save_strategy": "no", "bf16": False}
arguments |= {"use_cpu": not torch.cuda.is_available(), "disable_tqdm": True, "report_to": "none"}
callbacks = [Witness(), *([tf.EarlyStoppingCallback(options["patience"])] if "patience" in options else [])]
trainer = kind(
    model,
    settings(**arguments | options.get("arguments", {})),
    train_dataset=train,
    eval_dataset=test,
    processing_class=tokenizer,
    callbacks=callbacks,
    **more,
)
if "scale" in options:
    trainer.accelerator.scaler._init_scale = options["scale"]
if not os.environ.get("PLAIN"):
    import pscluster

    pscluster.transformers.distribute(trainer)
scores = []
for call in range(options.get("calls", 1)):
    scores += [trainer.evaluate()["eval_loss"]] if call else []
    trainer.train(resume_from_checkpoint=options.get("resume"))
trainer.save_model("final")
final = trainer.evaluate() | {"between the calls": sum(scores)}
assert any(Path("final").iterdir())  # Scripts read their model back, though only the chief has written it.
figures = {"history": trainer.state.log_history, "final": final, "best": trainer.state.best_model_checkpoint}
if trainer.is_world_process_zero():
    Path("figures.json").write_text(json.dumps(figures))
