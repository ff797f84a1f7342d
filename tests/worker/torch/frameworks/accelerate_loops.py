"""Other shapes of a loop for Accelerate: `accelerate_loops.py FUNCTION FOLDER`.

With PLAIN set, it takes Accelerate's own class. The result is `FOLDER/weights.pt`.
"""

import copy
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

if os.environ.get("PLAIN"):
    from accelerate import Accelerator
else:
    from pscluster.accelerate import Accelerator


def parts(rate=0.1):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5)


def data():
    samples = TensorDataset(torch.randn(45, 4), torch.randn(45, 1))
    return DataLoader(samples, 8, shuffle=True, generator=torch.Generator().manual_seed(1))


def kill_the_chief(accelerator, folder):
    if accelerator.is_main_process and not (os.environ.get("PLAIN") or (folder / "killed").exists()):
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def gan(accelerator, _):
    """Two optimisers take turns, and a scheduler that was not prepared is stepped once an epoch."""
    maker = nn.Linear(1, 4)
    making, judge, judging = torch.optim.SGD(maker.parameters(), lr=0.2), *parts()
    maker, making, judge, judging, loader = accelerator.prepare(maker, making, judge, judging, data())
    scheduler = torch.optim.lr_scheduler.StepLR(judging, 1, 0.7)
    for _ in range(4):
        for step, (real, noise) in enumerate(loader):
            judging.zero_grad()
            accelerator.backward(
                functional.softplus(-judge(real)).mean() + functional.softplus(judge(maker(noise))).mean()
            )
            accelerator.clip_grad_norm_(judge.parameters(), 0.3)
            judging.step()
            if step % 2:
                making.zero_grad()
                accelerator.backward(functional.softplus(-judge(maker(noise))).mean())
                making.step()
        scheduler.step()
    return nn.ModuleList([maker, judge])


def endless(accelerator, _):
    """One `enumerate` counts through all epochs, and the script holds its iterator as it breaks off."""

    def again_and_again():
        while True:
            yield from loader

    model, optimizer, loader = accelerator.prepare(*parts(), data())
    next(iter(accelerator.prepare(data())))
    bar = tqdm(enumerate(again_and_again(), 1), disable=True)
    for step, (x, y) in bar:
        optimizer.param_groups[0]["lr"] = 0.3 / step**0.5
        accelerator.backward(functional.mse_loss(model(x), y, reduction="sum") * 0.11)
        optimizer.step()
        model.zero_grad()
        if step >= 22 and accelerator.sync_gradients:
            break
    return model


def picky(accelerator, folder):
    """It leaves out batches, evaluates within the loop, and saves numbered checkpoints on the chief alone."""
    model, optimizer, loader, other = accelerator.prepare(*parts(), data(), data())
    accelerator.project_configuration.automatic_checkpoint_naming = True
    accelerator.project_configuration.set_directories(folder)
    for _ in range(5):
        for step, (x, y) in enumerate(loader):
            if step == 5:
                break
            if step == 1:
                continue
            model.train()
            optimizer.zero_grad()
            accelerator.backward(functional.mse_loss(model(x), y))
            optimizer.step()
            if step == 3:
                model.eval()
                assert sum(len(model(own)) for own, _ in other) == 45
                if accelerator.is_main_process:
                    accelerator.save_state()
    return model


def pretrained(accelerator, folder):
    """A language model with LoRA is never put into training mode, and is saved after every epoch."""
    import peft
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"])).eval()
    words = torch.randint(20, (45, 7))
    labels = words.masked_fill(torch.arange(7) > torch.randint(1, 7, (45, 1)), -100)
    accelerator.gradient_accumulation_steps = 2
    with accelerator.main_process_first():
        loader = DataLoader(TensorDataset(words, labels), 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for epoch in range(4):
        for words, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(input_ids=words, labels=labels).loss)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.wait_for_everyone()
        accelerator.unwrap_model(model).save_pretrained(
            folder / f"epoch_{epoch}", is_main_process=accelerator.is_main_process
        )
    return model


def void_at_the_end(accelerator, folder):
    """The script counts a step that must be done again, and breaks off after it."""
    model, optimizer, loader = accelerator.prepare(*parts(), data())
    steps = 0
    for x, y in loader:
        accelerator.backward(functional.mse_loss(model(x), y))
        if steps == 3:
            kill_the_chief(accelerator, folder)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1  # noqa: SIM113
        if steps == 4:
            break
    return model


def lost_save(accelerator, folder):
    """The chief dies just before it saves. The script then goes back to what was saved."""
    model, optimizer, loader = accelerator.prepare(*parts(), data())
    for epoch in range(4):
        for x, y in loader:
            accelerator.backward(functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        if epoch == 0:
            kill_the_chief(accelerator, folder)
            accelerator.save_state(folder / "state")
        if epoch == 2:
            accelerator.load_state(folder / "state")
    return model


def best_in_memory(accelerator, _):
    """It ends with its best weights, which it keeps in a variable, and with a list of its scores."""
    model, optimizer, loader = accelerator.prepare(*parts(), data())
    best, scores = copy.deepcopy(model.state_dict()), []
    for epoch in range(4):
        for x, y in loader:
            accelerator.backward(functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        if not getattr(accelerator, "caught_up", True):
            continue
        scores.append(model[0].weight.sum().item())
        if epoch == 0:
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    model[0].bias.data += sum(scores)
    return model


def own_log(accelerator, folder):
    """Only a worker that began as the main process has the log."""
    if accelerator.is_main_process:
        log = (folder / "log.txt").open("a")
    model, optimizer, loader = accelerator.prepare(*parts(), data())
    for epoch in range(4):
        for x, y in loader:
            accelerator.backward(functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.is_main_process:
                print(epoch, file=log)
        if epoch == 0:
            kill_the_chief(accelerator, folder)
    return model


def own_folders(accelerator, folder):
    """As on several hosts, only the chief has the checkpoint that the script goes back to."""
    (own := folder / f"host-{os.getpid()}").mkdir()
    (own / "killed").touch()
    return lost_save(accelerator, own)


if __name__ == "__main__":
    torch.manual_seed(0)
    accelerator, folder = Accelerator(), Path(sys.argv[2])
    trained = globals()[sys.argv[1]](accelerator, folder)
    accelerator.save(trained.state_dict(), folder / "weights.pt")
