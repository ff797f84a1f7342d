"""Scripts that use `pscluster.Client`, under ps-launch."""

import json
import sys
from pathlib import Path

import pytest

from pscluster.worker.training.sample_order import BatchOrder
from tests.harness import Process, assert_close
from tests.worker.script import train

EXAMPLE = Path(__file__).parents[3] / "examples" / "numpy_regression.py"
ON_GPU = [pytest.param(library, marks=pytest.mark.gpu) for library in ("cupy", "torch-cuda")]


def one_process():
    torch = pytest.importorskip("torch")
    *data, params = train.problem()
    params = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    optimizer = torch.optim.Adam(params.values(), lr=0.01, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, train.STEPS)
    order = BatchOrder(train.SAMPLES, train.BATCH, 0)
    for step in range(train.STEPS):
        x, y, weights = (torch.tensor(array[order.indices(step)]) for array in data)
        loss = (x @ params["w"] + params["b"] - y).square().mean(1) @ weights / weights.sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params.values(), 0.5)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return {name: value.detach().numpy() for name, value in params.items()}, loss.item()


@pytest.mark.parametrize("library", ["numpy", *ON_GPU])
def test_three_workers_of_which_one_is_killed_equal_one_process(library, launch, tmp_path):
    if library != "numpy" and not pytest.importorskip("cupy").cuda.is_available():
        pytest.skip("no GPU")
    run = launch(
        train.__file__,
        args=json.dumps([library, str(tmp_path / "fired")]),
        cluster__workers=3,
        cluster__servers=2,
        cluster__gpus="none" if library == "numpy" else "only",
    ).wait()
    assert [event["member"] for event in run.events("left")] == ["worker-1"]
    weights, loss = one_process()
    assert_close(run.weights, weights)
    assert run.result["metrics"] == pytest.approx({"train_loss": loss, "bias": float(weights["b"])}, abs=1e-5)


def test_the_example_gives_the_same_alone_and_in_a_job(launch, started, tmp_path):
    started.append(Process([sys.executable, EXAMPLE], tmp_path))
    line = started[0].wait().output.strip()
    assert line.startswith("bias 3.000")
    assert f"[worker-1] {line}" in launch(EXAMPLE, cluster__workers=2, cluster__gpus="none").wait().output


def test_an_exception_is_shown_once_with_its_traceback(launch, tmp_path):
    source = EXAMPLE.read_text().replace(
        "    inputs = ", "    {}[step.number] if step.number == 4 else 0\n    inputs = "
    )
    (tmp_path / "broken.py").write_text(source)
    run = launch("broken.py", cluster__workers=2, cluster__max_restarts=1, cluster__gpus="none").wait(1)
    assert run.events("restarted")
    assert run.output.count("Traceback") == 1
    frames = [line for line in run.output.splitlines() if line.startswith("  File")]
    assert len(frames) == 1 and "broken.py" in frames[0]
    assert "KeyError: 4" in run.result["reason"]


def test_a_script_that_never_trains_fails_the_job(launch, tmp_path):
    (tmp_path / "idle.py").write_text("print('nothing to do')")
    run = launch("idle.py", cluster__gpus="none").wait(2)
    assert "[worker-0] nothing to do" in run.output and "the script ended without training" in run.output
