"""Gradients leave during backward only where that gives one process's model, whatever a script does."""

from pathlib import Path

import pytest

from tests.worker.torch.test_scripts import script

slow = pytest.mark.slow
HABITS = Path(__file__).with_name("habits.py")
ANYWHERE = ["weight", "nan", "zero_grad", "sign", "backward"]


def resends(run):
    return [event for event in run.events("view") if "had left during backward" in event["text"]]


@pytest.mark.parametrize(
    ("cluster", "micro_batch", "scaling", "surprises"),
    [
        ({"update": "workers"}, 0, "scaled", ["unscale", *ANYWHERE]),
        pytest.param({"update": "workers", "transport": "tcp"}, 2, "plain", ANYWHERE, marks=slow),
        pytest.param({"update": "servers"}, 2, "scaled", ["rate", *ANYWHERE], marks=slow),
        pytest.param(
            {"update": "servers", "transport": "tcp", "replicas": 2}, 0, "plain", ANYWHERE, marks=slow
        ),
    ],
    ids=["workers", "workers-tcp", "servers", "servers-tcp"],
)
def test_a_script_that_breaks_its_habits(
    cluster, micro_batch, scaling, surprises, device, launch, script_job
):
    arguments = [micro_batch, scaling, *surprises]
    cluster = {"workers": 2, "servers": 2, "sum_on_gpus": False, **cluster}
    run = launch(script_job(HABITS, arguments, device, cluster=cluster)).wait()
    steps = 5 * len(surprises) + 3
    assert run.output.count(f"compared {steps} steps in {steps * (2 if micro_batch else 1)} passes") == 2
    assert [event["step"] for event in resends(run)] == list(range(4, steps, 5))
    assert not run.events("skipped")


WIDE = """
    import copy
    from pscluster.worker.torch.update.push import Pusher
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8))).to(device)
    twin, data = copy.deepcopy(model), torch.randn(8, 512, device=device)
    own, plain = (torch.optim.SGD(net.parameters(), lr=1) for net in (model, twin))
    early, close = [], Pusher._close
    Pusher._close = lambda self, push, *rest: (early.append(bool(push.early)), close(self, push, *rest))[1]
    job = ps.join(model, own)

    def step_twin():
        twin(data).square().mean().backward()
        plain.step(), plain.zero_grad()
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)
"""
LINKED = {"workers": 2, "servers": 1, "transport": "tcp"}


def test_the_default_overlaps_and_grows_wary(device, launch, script_job):
    source = f"""{WIDE}
    for step, x in enumerate(job.batches(data, batch=8, steps=24)):
        model(x).square().mean().backward()
        job.step(weight=1 if step in (4, 9) else None)
        step_twin()
    print("early in", [step for step, was in enumerate(early) if was])
    """
    run = launch(script_job(script(source), device=device, cluster=LINKED)).wait()
    assert run.output.count(f"early in {[2, 3, *range(18, 24)]}") == 2
    assert [event["step"] for event in resends(run)] == [4]


@slow
def test_a_pass_that_a_break_has_abandoned_leaves_no_trace(device, launch, script_job):
    source = f"""{WIDE}
    for loop in range(2):
        for step, x in enumerate(job.batches(data, batch=8, steps=6)):
            if step == 4:
                model(x).abs().mean().backward()
                break
            model(x).square().mean().backward()
            if job.step():
                step_twin()
    print("compared", job.steps_done, "with", early[3])
    """
    run = launch(script_job(script(source), device=device, cluster=LINKED)).wait()
    assert run.output.count("compared 8 with True") == 2


@slow
def test_async_mode_computes_a_step_again_that_has_left_too_early(device, launch, script_job):
    source = WIDE.replace("ps.join(model, own)", "ps.join(model, own, overlap=True)")
    source += """
    for count, x in enumerate(job.batches(data, batch=8, steps=8)):
        model(x).square().mean().backward()
        if count == 4:
            model.zero_grad()
            model(x).abs().mean().backward()
        if job.step():
            step_twin()
    print("compared", job.steps_done, "steps in", count + 1, "passes")
    """
    cluster, sync = {"workers": 1, "servers": 1}, {"mode": "async", "scale_rate": False}
    run = launch(script_job(script(source), device=device, cluster=cluster, sync=sync)).wait()
    assert "compared 8 steps in 9 passes" in run.output
    assert len(resends(run)) == 1
