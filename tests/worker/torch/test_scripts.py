"""What the launcher makes of a script's output, exceptions, pauses and mistakes."""

import json
import textwrap

import pytest

HEAD = """
import logging, sys, time
from pathlib import Path
import torch
import pscluster.torch as ps
from pscluster.deploy.status.client import fetch_status
from pscluster.worker.script.participant import participant

me = participant().session.me.name
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = torch.nn.Linear(4, 2).to(device)
data = torch.randn(16, 4)
"""
PAIR = {"workers": 2, "servers": 1}


def script(body):
    return HEAD + textwrap.dedent(body)


def loop(inside, before="", **options):
    """`inside` runs between backward and step."""
    return script(f"""
        {before}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        job = ps.join(model, optimizer, **{options})
        for x in job.batches(data, batch=8, steps=9):
            model(x.to(device)).square().mean().backward()
            {inside}
            job.step()
    """)


def test_logs_prints_and_a_long_evaluation(launch, script_job, tmp_path):
    source = script("""
        logging.basicConfig(level=logging.INFO)
        job = ps.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for x in job.batches(data, batch=2, steps=1000):
            if job.steps_done == 0:
                print("draws", torch.rand(()).item(), "for", len(x))
            loss = model(x).square().mean()
            loss.backward()
            job.step(loss)
            if job.steps_done == 2:
                job.log(rank=int(me[-1]))
                job.log(test_accuracy=torch.tensor(0.25))
            if job.steps_done == 4 and job.is_chief:
                time.sleep(6.5)
                logging.info("%s", fetch_status(Path(sys.argv[1]).read_text().strip(), 30)["waiting_for"])
        if job.is_chief:
            job.log(test_accuracy=0.75)
    """)
    timeouts = {"stall_timeout": 2, "session_timeout": 4}
    out = tmp_path / "out"
    job = script_job(source, [out / "status_url"], train={"steps": 6, "batch": 7}, cluster=PAIR | timeouts)
    run = launch(job, out=out).wait()
    assert len(run.events("view")) == 1
    assert "[worker-0] INFO:root:the script of worker-0 to begin its next step" in run.output
    draws = {line.split()[0]: line.split()[2:] for line in run.output.splitlines() if " draws " in line}
    assert [draws["[worker-0]"][2], draws["[worker-1]"][2]] == ["4", "3"]
    assert draws["[worker-0]"][0] != draws["[worker-1]"][0]
    assert "rank 0.5000  test accuracy 25.00%" in run.output, "the progress line"
    assert run.result["steps"] == 6
    assert run.result["metrics"].items() >= {"rank": 0.5, "test_accuracy": 0.75}.items()
    points = [json.loads(line) for line in (run.out / "metrics.jsonl").read_text().splitlines()]
    assert [(p["step"], p["test_accuracy"]) for p in points if "loss" not in p] == [(2, 0.25), (6, 0.75)]
    (events,) = (run.out / "tensorboard").iterdir()
    assert b"test/accuracy" in events.read_bytes() and b"train/rank" in events.read_bytes()


def test_workers_whose_models_differ_are_refused(launch, script_job):
    source = loop("pass", before="model = torch.nn.Linear(4, 2 + int(me[-1]))")
    run = launch(script_job(source, cluster=PAIR)).wait(1)
    assert "does not train this job's model: its tensor weight has shape" in run.output


@pytest.mark.parametrize(
    ("source", "words"),
    [
        pytest.param(
            loop("optimizer.param_groups[0]['lr'] = 0.2 if job.is_chief and job.steps_done == 3 else 0.1"),
            "the workers disagree in step 3: {}.0.lr is 0.1 here, and 0.2 on the chief",
            id="rates",
        ),
        pytest.param(
            loop(
                "model.seen += job.is_chief", "model.register_buffer('seen', torch.tensor(0, device=device))"
            ),
            "the workers disagree on the buffer seen (I64)",
            id="counter",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            loop(
                "model.sums.lerp_(x.sum(0).to(device), 0.1)",
                "model.register_buffer('sums', torch.zeros(4, device=device))",
            ),
            "the buffer sums follows the samples of a pass",
            id="codebook",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            loop("model.weight.data.mul_(0.5 if job.is_chief and job.steps_done == 5 else 1)"),
            "weight was changed outside job.step()",
            id="edit",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.parametrize("site", [pytest.param("servers", marks=pytest.mark.slow), "workers"])
def test_workers_that_disagree_fail_the_job(source, words, site, device, launch, script_job):
    run = launch(script_job(source, device=device, cluster=PAIR | {"update": site})).wait(1)
    assert words.format("used" if site == "servers" else "param_groups") in run.output


def test_an_edit_that_the_servers_would_undo_is_refused_before_its_step(device, launch, script_job):
    source = loop("model.weight.data.clamp_(0, 0.01)")
    run = launch(script_job(source, device=device, cluster={"workers": 1, "servers": 1})).wait(1)
    assert run.result["steps"] == 0
    assert "weight was changed outside job.step()" in run.output


@pytest.mark.gpu
def test_a_lone_gpu_never_saves_what_came_of_a_gradient_that_was_not_finite(launch, script_job):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    source = loop("model.bias.grad[0] = float('nan') if job.steps_done == 3 else 0")
    job = script_job(source, device="cuda", cluster={"max_restarts": 0}, checkpoint={"every": 1, "keep": 9})
    run = launch(job).wait(1)
    assert "the gradient was not finite at step 3" in run.output
    assert not (run.out / "model.safetensors").exists()
    assert all(int(path.name[5:]) <= 3 for path in (run.out / "checkpoints").glob("step-*"))


def test_frozen_tensors_do_not_cross_the_network_in_a_step(launch, script_job):
    before = "model.register_parameter('base', torch.nn.Parameter(torch.rand(2**20), requires_grad=False))"
    cluster = {"workers": 1, "servers": 2, "replicas": 2, "transport": "tcp"}
    source = loop("time.sleep(0.01)", before)
    run = launch(script_job(source, train={"steps": 100}, cluster=cluster, checkpoint={"every": 0})).wait()
    status = json.loads((run.out / "status.json").read_text())
    moved = sum(server["bytes_sent"] + server["bytes_received"] for server in status["servers"])
    # It would be 16 MiB a step. Only the chunk in which the frozen tensor meets the trained ones travels.
    assert 4 * 2**20 < moved < 100 * 5 * status["chunk_bytes"] < 100 * 6 * 2**20


@pytest.mark.parametrize("unused", [0, pytest.param(2**25, marks=pytest.mark.slow)])
@pytest.mark.parametrize("site", ["servers", pytest.param("workers", marks=pytest.mark.slow)])
def test_replies_that_come_while_backward_runs(unused, site, device, launch, script_job):
    """With the unused values, a GPU has no room to land a whole version."""
    source = script(f"""
        import copy
        layers = [part for _ in range(8) for part in (torch.nn.Linear(700, 700), torch.nn.Tanh())]
        model = torch.nn.Sequential(*layers)
        model.idle = torch.nn.Parameter(torch.ones({unused}))
        twin, data = copy.deepcopy(model.to(device)), torch.randn(8, 700, device=device)
        for layer in layers[:8:2]:
            layer.weight.register_hook(lambda grad: time.sleep(0.01))
        own, plain = (torch.optim.SGD(net.parameters(), lr=1, momentum=0.5) for net in (model, twin))
        job = ps.join(model, own, overlap=True)
        for x in job.batches(data, batch=8, steps=5):
            (model(x) - x).square().mean().backward()
            job.step()
            (twin(data) - data).square().mean().backward()
            plain.step(), plain.zero_grad()
            torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)
        print("compared", job.steps_done)
    """)
    cluster = PAIR | {"update": site, "sum_on_gpus": False}
    run = launch(script_job(source, device=device, cluster=cluster)).wait()
    assert run.output.count("compared 5") == 2
