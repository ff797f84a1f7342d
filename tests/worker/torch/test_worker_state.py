"""What lives on the workers: frozen tensors, their own optimisers, their memory and their evaluations."""

import json
import textwrap

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import assert_close

HEAD = """
import copy, os, signal, sys, time
from pathlib import Path
import torch
from torch import nn
import pscluster.torch as ps
from pscluster.worker.script.participant import participant

me = participant().session.me.name
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)
data = torch.randn(48, 4)


def once(name):
    fired = Path(name).exists()
    Path(name).touch()
    return not fired


def loss_of(net, x):
    x = x.to(net[0].weight)
    return (net(x) - x).square().mean()


def compare(twin, optimizer, steps, tolerance=1e-5):
    for step in range(steps):
        loss_of(twin, data[step % 2 * 24 :][:24]).backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=tolerance)
    print("as one process")
"""
PAIR = {"workers": 2, "servers": 1}
slow = pytest.mark.slow


def script(body):
    return HEAD + textwrap.dedent(body)


FROZEN = script("""
    model.base = nn.Parameter(torch.rand(2**21, device=device).bfloat16(), requires_grad=False)
    model[0].requires_grad_(False)
    twin = copy.deepcopy(model)
    if me == "worker-1" or Path("another base").exists():
        model[0].weight.data += 1
    job = ps.join(model, torch.optim.Adam(model[2].parameters(), eps=1e-5), export=sys.argv[1])
    assert job.is_chief == (me == "worker-0")
    for x in job.batches(data, batch=24, shuffle=False):
        loss_of(model, x).backward()
        job.step()
    compare(twin, torch.optim.Adam(twin[2].parameters(), eps=1e-5), job.steps_done)
    job.save("saved.safetensors")
""")


@pytest.mark.parametrize("site", ["workers", pytest.param("servers", marks=slow)])
def test_frozen_tensors_reach_a_worker_that_has_others_and_are_stored_once(
    site, device, launch, script_job, tmp_path
):
    keys = {"cluster": PAIR | {"update": site}, "train": {"steps": 6}, "checkpoint": {"every": 2}}
    run = launch(script_job(FROZEN, ["all"], device, **keys)).wait()
    assert run.output.count("as one process") == 2
    sizes = [path.stat().st_size for path in (run.out / "checkpoints").rglob("*.safetensors")]
    assert len(sizes) > 3 and [size > 2**22 for size in sizes if size > 2**16] == [True]
    assert json.loads((run.out / "status.json").read_text())["update"] == site
    whole = load_file(run.out / "model.safetensors")
    assert whole["base"].dtype == torch.bfloat16
    torch.testing.assert_close(whole, load_file(tmp_path / "saved.safetensors"), rtol=0, atol=0)

    (frozen,) = run.out.glob("checkpoints/frozen-*")
    sound = frozen.read_bytes()
    frozen.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    refused = launch(run.out, "--resume", out=run.out, train__steps=9).wait(2)
    assert f"{frozen} does not match its checksum" in refused.output
    frozen.write_bytes(sound)
    if site == "servers":  # The cure that the message names.
        frozen.unlink()
        launch(run.out, "--resume", out=run.out, train__steps=7, cluster__workers=1).wait()
        assert frozen.read_bytes() == sound

    (tmp_path / "another base").touch()
    resumed = launch(run.out, "--resume", out=run.out, train__steps=9, cluster__workers=1).wait()
    assert resumed.output.count("as one process") == 1


@slow
def test_an_export_of_what_was_trained_needs_the_same_base_again(device, launch, script_job, tmp_path):
    run = launch(script_job(FROZEN, ["trained"], device, cluster=PAIR, train={"steps": 6})).wait()
    assert sum(path.stat().st_size for path in run.out.rglob("*.safetensors")) < 2**16
    for path in (run.out / "model.safetensors", tmp_path / "saved.safetensors"):
        assert load_file(path).keys() == {"2.weight", "2.bias"}
    assert launch(run.out, "--resume", out=run.out, train__steps=9).wait().output.count("as one process") == 2
    (tmp_path / "another base").touch()
    refused = launch(run.out, "--resume", out=run.out, train__steps=12).wait(2)
    assert "load the same base model again" in refused.output and refused.result["steps"] == 9


@pytest.mark.parametrize("workers", [pytest.param(1, marks=slow), 2])
def test_a_worker_that_runs_out_of_memory_halves_its_passes(workers, device, launch, script_job):
    """On a GPU the memory really runs out: a sample needs 256 MiB, and the worker has room for seven."""
    source = script("""
        twin = copy.deepcopy(model)
        if device == "cuda" and me == "worker-0":
            torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
        job = ps.join(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        for x in job.batches(data, batch=24, steps=40, shuffle=False):
            view = participant().loop.view
            time.sleep(len(view.workers) == 1 and not view.solo)
            if job.steps_done >= 3 and device == "cuda":
                torch.empty(len(x), 2**28, dtype=torch.uint8, device=device)
                torch.cuda.empty_cache()
            elif job.steps_done >= 3 and me == "worker-0" and len(x) > 7:
                raise torch.OutOfMemoryError("CUDA out of memory")
            loss_of(model, x).backward()
            job.step()
        compare(twin, torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9), 40)
    """)
    cluster = {"workers": workers, "max_restarts": 0}
    run = launch(script_job(source, device=device, cluster=cluster)).wait()
    assert run.output.count("as one process") == workers and "Traceback" not in run.output
    assert "worker-0 ran out of memory, and goes on with passes of at most 6 samples" in run.output


@slow
def test_a_copy_that_has_drifted_takes_the_chiefs_values(device, launch, script_job):
    source = script("""
        twin = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def round_otherwise(*_):
            if me == "worker-1" and job.steps_done <= 5:
                model[0].bias.data *= 1 + 2e-7

        optimizer.register_step_post_hook(round_otherwise)
        job = ps.join(model, optimizer)
        for x in job.batches(data, batch=24, steps=160, shuffle=False):
            if job.steps_done in (100, 159):
                print("bias", job.steps_done, model[0].bias.tolist())
            loss_of(model, x).backward()
            job.step()
        compare(twin, torch.optim.SGD(twin.parameters(), lr=0.1), 160)
    """)
    run = launch(script_job(source, device=device, cluster=PAIR)).wait()
    lines = {line.partition("] ")[2] for line in run.output.splitlines()}
    assert [sum(line.startswith(f"bias {step}") for line in lines) for step in (100, 159)] == [2, 1]
    assert run.output.count("as one process") == 2


@slow
def test_an_evaluation_loses_a_worker_and_early_stopping_loses_the_chief(device, launch, script_job):
    source = script("""
        twin = copy.deepcopy(model)
        job = ps.join(model, torch.optim.SGD(model.parameters(), lr=0.1))

        def figures(x):
            time.sleep(0.02)
            if job.steps_done == 4 and job.is_chief and once("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            with open(f"evaluated-{job.steps_done}", "a") as file:
                print(me, file=file)
            return {"loss": loss_of(model, x)}

        for epoch in range(100):
            for x in job.batches(torch.utils.data.DataLoader(data, 24)):
                loss_of(model, x).backward()
                job.step()
            loss = job.evaluate(data[:47], figures, batch=2)["loss"]
            if job.caught_up:
                assert abs(loss - loss_of(model, data[:47])) < 1e-6
            job.state["patience"] = job.state.get("patience", 6) - 1
            if not job.state["patience"]:
                break
        compare(twin, torch.optim.SGD(twin.parameters(), lr=0.1), 12)
    """)
    run = launch(job := script_job(source, device=device, cluster={"workers": 3})).wait()
    assert "worker-0" in [event["member"] for event in run.events("left")]
    assert run.result["steps"] == 12 and run.output.count("as one process") >= 2
    names = (job.parent / "evaluated-2").read_text().split()
    assert len(set(names)) > 1 and 24 <= len(names) < 48


@slow
@pytest.mark.parametrize(
    ("before", "optimizer", "tolerance"),
    [
        ("model.bfloat16()", "torch.optim.AdamW(net.parameters(), 0.01)", 1e-2),
        ("model.double()", "torch.optim.Adafactor(net.parameters())", 1e-5),
        ("pass", "torch.optim.Muon([net[0].weight, net[2].weight], 0.01)", 1e-3),
        ("pass", "ScheduleFree(net.parameters(), {'lr': 0.1})", 1e-5),
    ],
)
def test_other_optimisers_and_types_through_a_kill_of_every_worker(
    before, optimizer, tolerance, device, launch, script_job
):
    """bf16 rounds each part's gradient on its own, and Muon computes in bf16."""
    source = script(f"""
        class ScheduleFree(torch.optim.Optimizer):
            def step(self):
                for group in self.param_groups:
                    group["count"] = group.get("count", 0) + 1
                    for param in group["params"]:
                        fast = self.state[param].setdefault("z", param.data.clone())
                        param.data.lerp_(fast, 1 / group["count"]).sub_(param.grad, alpha=group["lr"] / 4)
                        fast.sub_(param.grad, alpha=group["lr"])

        def make(net):
            return {optimizer}

        {before}
        twin = copy.deepcopy(model)
        job = ps.join(model, make(model))
        for x in job.batches(data, batch=24, steps=10, shuffle=False):
            loss_of(model, x).backward()
            if job.steps_done == 6 and once(me):
                while not Path("run/checkpoints/step-00000004").exists():
                    time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGKILL)
            job.step()
        compare(twin, make(twin), 10, {tolerance})
    """)
    job = script_job(source, device=device, cluster=PAIR, checkpoint={"every": 4})
    run = launch(job, out=job.parent / "run").wait()
    assert "checkpoint" in [event["source"] for event in run.events("view")]
    assert "as one process" in run.output


COUNTING = script("""
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job = ps.join(model, optimizer)


    def train(job):
        global_step, saves, best = 0, 0, None
        for epoch in range(8):
            sizes, count = [], 0
            for x in job.batches(torch.utils.data.DataLoader(data, 24)):
                optimizer.param_groups[0]["lr"] = 0.2 * 0.9**global_step
                loss_of(model, x).backward()
                if job.is_chief and job.steps_done in (5, 11) and once(f"killed at {job.steps_done}"):
                    os.kill(os.getpid(), signal.SIGKILL)
                if job.steps_done < 11 and Path("killed at 5").exists():
                    time.sleep(3 * (len(participant().loop.view.workers) < 2))
                job.step()
                global_step, count = global_step + 1, count + 1
                sizes.append(len(x))
            sum(sizes) / (len(sizes) if sys.argv[1] == "divides" else count)
            if job.is_chief:
                score = torch.tensor([5, 3, 4, 2, 6, 7, 8, 9][epoch])
                if best is None or score < best:
                    best, saves = score, saves + 1
        print("counted", global_step, *([int(best), saves] if job.is_chief else ()))


    train(job)
    plain = torch.optim.SGD(twin.parameters(), lr=0.2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(plain, 0.9)
    plain.register_step_post_hook(lambda *_: schedule.step())
    compare(twin, plain, 16)
""")


@slow
def test_plain_variables_count_as_in_one_process_through_the_death_of_two_chiefs(launch, script_job):
    run = launch(script_job(COUNTING, ["counts"], cluster=PAIR)).wait()
    assert [event["member"] for event in run.events("left")] == ["worker-0", "worker-1"]
    assert {event["source"] for event in run.events("view")[1:]} <= {"servers", "workers"}
    assert "[worker-0] counted 16 2 3" in run.output and "[worker-0] as one process" in run.output


@slow
def test_the_job_goes_on_without_a_worker_that_cannot_catch_up(launch, script_job, tmp_path):
    (tmp_path / "killed at 11").touch()
    run = launch(script_job(COUNTING, ["divides"], cluster=PAIR)).wait()
    assert "ZeroDivisionError" in run.output and "max(count, 1)" in run.output
    assert "cannot catch up, so the job goes on without it" in run.output
    assert "[worker-1] counted 16 2 3" in run.output and "[worker-1] as one process" in run.output


PHASES = script("""
    import random


    class Shuffled(torch.utils.data.IterableDataset):
        def __init__(self):
            self.random = random.Random(0)

        def __iter__(self):
            return iter(self.random.sample(list(data), 48))


    def train(source, epochs, aim):
        global global_step
        for _ in range(epochs):
            for x in job.batches(torch.utils.data.DataLoader(source, 24)):
                x = x.to(device)
                (model(x) - aim(x)).square().mean().backward()
                job.step()
                global_step += 1


    job = ps.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
    global_step, stream = 0, Shuffled()
    while global_step < 4:
        train(stream, 1, torch.sin)
    teacher = copy.deepcopy(model).requires_grad_(False)
    model[2].reset_parameters()
    train(torch.utils.data.Subset(data, torch.randperm(48)[:24]), 1, teacher)
    if sys.argv[2] == "saves":
        torch.save(model.state_dict(), "model.pt")
    train(stream, int(sys.argv[1]), teacher)
    print("ended at", global_step)
""")


@slow
def test_phases_that_copy_draw_and_count_between_their_loops(device, launch, script_job, tmp_path):
    job = script_job(PHASES, [5, "no"], device)
    whole, first = launch(job), launch(job, args="[2, saves]", cluster__workers=2).wait()
    saved = (tmp_path / "model.pt").read_bytes()
    refused = launch(job, "--resume", out=first.out, args="[5, saves]").wait(2)
    assert "would save or copy untrained weights" in refused.output
    assert (tmp_path / "model.pt").read_bytes() == saved
    resumed = launch(job, "--resume", out=first.out).wait()
    assert "ended at 15" in resumed.output
    assert_close(resumed.weights, whole.wait().weights)


@slow
def test_a_save_is_made_up_for_when_the_chief_dies_before_it(launch, script_job, tmp_path):
    source = script("""
        job = ps.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for epoch in range(3):
            for x in job.batches(data, batch=24, epochs=1, shuffle=False):
                loss_of(model, x).backward()
                job.step()
            if epoch == 1 and job.is_chief and once("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            job.save(f"epoch-{epoch}.safetensors", model[0])
    """)
    job = script_job(source, cluster=PAIR)
    assert "worker-0" in [event["member"] for event in launch(job).wait().events("left")]
    found = load_file(tmp_path / "epoch-1.safetensors")
    launch(job).wait()
    torch.testing.assert_close(found, load_file(tmp_path / "epoch-1.safetensors"), rtol=0, atol=1e-6)


@slow
def test_quantisation_aware_training_gets_whole_batches(launch, script_job):
    source = script("""
        from torch.ao import quantization

        model.qconfig = quantization.get_default_qat_qconfig("qnnpack")
        model = quantization.prepare_qat(model)
        twin = copy.deepcopy(model)
        job = ps.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for x in job.batches(data, batch=24, steps=8, shuffle=False):
            loss_of(model, x).backward()
            job.step()
        compare(twin, torch.optim.SGD(twin.parameters(), lr=0.1), 8)
    """)
    run = launch(script_job(source, cluster=PAIR)).wait()
    assert run.output.count("as one process") == 2 and run.output.count("needs whole batches") == 1
