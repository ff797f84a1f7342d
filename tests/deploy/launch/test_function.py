"""`pscluster.launch`, from callers that are not a fresh command."""

import logging
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pscluster
from tests.harness import ENDLESS, MARK, Process, Run, marked_processes, small_job

TRAIN = """
import sys
import numpy as np
import pscluster

def train():
    print("rate", *sys.argv[1:])
    w, client = np.zeros(4, np.float32), pscluster.Client()
    client.register({"w": w}, samples=60, batch=6, steps=3)
    while client.pull():
        client.push({"w": w}, loss=0.5)
"""
ITSELF = "print(pscluster.launch(__file__, out='run', set=['cluster.gpus=none'])['state'], 'for the caller')"


def process_state():
    root, own = logging.getLogger(), logging.getLogger("pscluster")
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return handlers, list(root.handlers), root.level, list(own.handlers), own.level, pscluster.in_job()


def test_a_thread_launches_and_resumes_and_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(MARK, str(tmp_path))
    Path("train.py").write_text(TRAIN + "train()")
    before, sets = process_state(), {"cluster.gpus": "none", "cluster.workers": np.int64(1)}
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(pscluster.launch, Path("train.py"), set=sets, args=["3e-4", 2]).result()
    assert (first["state"], first["steps"], first["metrics"]) == ("finished", 3, {"train_loss": 0.5})
    assert Path(first["out"], "model.safetensors").is_file() and Path(first["out"], "report.html").is_file()
    assert "[worker-0] rate 3e-4 2" in capsys.readouterr().out
    second = pscluster.launch(first["out"], resume=True)
    assert (second["state"], second["out"]) == ("finished", first["out"])
    assert process_state() == before
    assert not marked_processes(str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a job"),
        ({"job": {"script": "x.py"}}, "give a file's path"),
        ({"job": "digits", "hosts": ["a"]}, "the path of a hosts file"),
        ({"job": "digits", "set": "a=1"}, "give a dict"),
        ({"job": "digits", "set": {"a": object()}}, "set gives a the value"),
        ({"job": "digits", "args": "--lr 1"}, "a list of words"),
        ({"job": "digits", "resume": "runs/x"}, "True or False"),
        ({"job": "digits", "set": {"train.bacth": 3}}, "did you mean 'batch'"),
    ],
)
def test_bad_input_is_raised(arguments, message):
    with pytest.raises(pscluster.InputError, match=message):
        pscluster.launch(**arguments)


def test_importing_it_stays_light():
    code = "from pscluster import launch; import sys; print({'numpy', 'typer', 'zmq'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("guarded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_script_that_launches_itself_needs_a_guard(guarded, started, tmp_path):
    call = f"if not pscluster.in_job():\n    {ITSELF}\nelse:\n    train()" if guarded else ITSELF
    (tmp_path / "self.py").write_text(TRAIN + call)
    started.append(Process([sys.executable, "self.py"], tmp_path))
    output = started[0].wait(0 if guarded else 1).output
    assert ("finished for the caller" if guarded else "under `if not pscluster.in_job():`") in output


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_is_saved_when_its_caller_is_interrupted_or_killed(number, started, tmp_path):
    job = small_job(tmp_path, train={"steps": ENDLESS})
    code = f"import torch, pscluster; torch.ones(99, 99).square().sum(); pscluster.launch('{job}', out='run')"
    started.append(run := Run.__new__(Run))
    Process.__init__(run, [sys.executable, "-c", code], tmp_path)
    run.out = tmp_path / "run"
    run.until_steps()
    run.process.send_signal(number)
    run.wait(-number)
    assert run.result["state"] == "interrupted" and any((run.out / "checkpoints").glob("step-*"))
    assert ("KeyboardInterrupt" in run.output) == (number == signal.SIGINT)
