"""However a job ends, the steps that it has taken are on the disk, and a script that cannot go on ends it."""

import os
import shutil
import signal
import textwrap
import time

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from pscluster.common.stored.checkpoint_format import list_checkpoints
from tests.harness import ENDLESS, Process, command, pid_of, wait_until
from tests.testbed import zookeeper

# After n steps, every weight is n. The model has more chunks than may be on their way to the disk at once.
SCRIPT = """
import atexit, multiprocessing, os, signal, sys, threading, time
from pathlib import Path
import numpy as np
import pscluster

def hold():
    Path("held").touch()
    while not Path("go").exists():
        time.sleep(0.02)

print("started")
w = np.zeros({size}, np.float32)
client = pscluster.Client()
client.register({{"w": w}}, samples=60, batch=6, steps={steps}, optimizer={{"type": "sgd", "lr": 1}})
while step := client.pull():
    {before}
    client.push({{"w": np.full_like(w, -1)}})
    {after}
{finally_}
"""
LAYOUTS = {"alone": {"cluster__workers": 1}, "servers": {"cluster__workers": 2, "cluster__servers": 2}}


def layouts(quick):
    """Runs a test in each layout. All but the `quick` one are left to the slow tests."""
    cases = [
        pytest.param(keys, id=k, marks=[] if k == quick else pytest.mark.slow) for k, keys in LAYOUTS.items()
    ]
    return pytest.mark.parametrize("layout", cases)


@pytest.fixture
def script(tmp_path, launch):
    """`before` and `after` are lines around the push, and `finally_` is the code after the loop."""

    def start(*arguments, steps=20, size=4, before="", after="", finally_="", **options):
        parts = {"before": before, "after": after, "finally_": textwrap.dedent(finally_)}
        (tmp_path / "train.py").write_text(SCRIPT.format(steps=steps, size=size, **parts))
        return launch(tmp_path / "train.py", *arguments, cluster__gpus="none", **options)

    return start


def saved_step(run):
    """Of the newest checkpoint, whose weights must be that step's."""
    step, path = list_checkpoints(run.out / "checkpoints")[0]
    assert np.all(load_file(path / "model.safetensors")["w"] == step)
    return step


def until_held(run, tmp_path):
    wait_until((tmp_path / "held").exists, lambda: f"the script to pause:\n{run.output}")


@layouts(quick="servers")
@pytest.mark.parametrize("pause", [pytest.param(0, marks=pytest.mark.slow), 0.3])
def test_checkpoints_follow_the_clock(script, layout, pause):
    timed = {"checkpoint__every": 0, "checkpoint__minutes": 0.005}
    run = script(steps=ENDLESS, before=f"time.sleep({pause})", **timed, **layout)
    wait_until(lambda: len(run.events("checkpoint")) >= 2, lambda: f"two checkpoints:\n{run.output}")
    run.process.kill()
    run.wait(-signal.SIGKILL)
    assert saved_step(run) > 0 and len(run.events("view")) == 1


def test_a_lone_workers_checkpoint_is_written_while_it_computes(script, tmp_path):
    run = script(size=4_000_000, before="step.number == 2 and hold()", checkpoint__every=2)
    until_held(run, tmp_path)
    wait_until(lambda: run.events("checkpoint"), "the checkpoint")
    assert saved_step(run) == 2


def test_a_stop_waits_for_a_lone_workers_long_step_and_says_so(script, tmp_path, started):
    run = script(before="step.number == 7 and hold()")
    until_held(run, tmp_path)
    started.append(stop := Process([*command("launch"), "--stop", run.out], tmp_path))
    wait_until(lambda: "waiting for worker-0 to finish computing" in stop.output, "the reason")
    time.sleep(5)  # Past the time for which a stop waits when nothing is alive.
    (tmp_path / "go").touch()
    assert "interrupted at step 8" in stop.wait().output
    assert saved_step(run.wait(130)) == 8


@layouts(quick="servers")
@pytest.mark.parametrize(
    "order", [pytest.param(1, marks=pytest.mark.slow), -1], ids=["launcher first", "launcher last"]
)
def test_a_sigterm_to_every_process_saves(script, layout, order):
    run = script(steps=ENDLESS, checkpoint__every=0, **layout)
    seen = run.until_steps()["step"]
    launcher = psutil.Process(run.process.pid)
    for process in [launcher, *launcher.children(recursive=True)][::order]:
        process.terminate()
    assert saved_step(run.wait(130)) == run.result["steps"] >= seen


@layouts(quick="alone")
def test_a_mistake_in_a_step_is_tried_twice_shown_once_and_leaves_a_checkpoint(script, layout):
    run = script(before="step.number == 15 and prnit()", **layout).wait(1)
    assert saved_step(run) == run.result["steps"] == 15
    assert run.output.count("Traceback") == 1 and "NameError" in run.result["reason"]
    assert max(run.output.count(f"[worker-{number}] started") for number in (0, 1)) <= 2


def test_a_mistake_that_a_restart_would_pass_over_ends_the_job(script):
    run = script(after="step.number == 14 and prnit()").wait(1)
    assert saved_step(run) == 15 and run.output.count("] started") == 1


def test_a_passing_fault_of_the_machine_costs_a_lone_worker_no_step(script):
    run = script(after="step.number == 14 and os.read(999, 1)").wait()
    assert "OSError" in run.output and [view["step"] for view in run.events("view")] == [0, 15]
    assert np.all(run.weights["w"] == 20)
    assert "minutes: 10" in (run.out / "job.yaml").read_text(), "by default a checkpoint is due by the clock"


@layouts(quick="alone")
def test_an_exception_after_the_loop_keeps_the_model_and_fails(script, layout, tmp_path):
    code = """
        client.log(accuracy=0.5)
        if client.is_chief and not Path("mended").exists():
            raise OSError("the upload failed")
        Path("done" if client.is_chief else "other").touch()
    """
    run = script(finally_=code, **layout).wait(1)
    assert np.all(run.weights["w"] == 20) and run.result["metrics"]["accuracy"] == 0.5
    assert "the model is saved" in run.result["reason"] and run.output.count("Traceback") == 1
    assert not run.events("restarted") and len(run.events("view")) == 1
    (tmp_path / "mended").touch()
    resumed = script("--resume", finally_=code, out=run.out, **layout).wait()
    assert resumed.events("view")[-1]["step"] == 20 and (tmp_path / "done").exists()


@layouts(quick="servers")
def test_code_after_the_loop_runs_to_its_end(script, layout, tmp_path):
    code = """
        if client.is_chief:
            hold()
            threading.Timer(1, Path("thread").touch).start()
            atexit.register(lambda: (time.sleep(1), Path("exit").touch()))
    """
    run = script(size=100_000, finally_=code, cluster__step_timeout=2, cluster__stall_timeout=2, **layout)
    until_held(run, tmp_path)
    wait_until(lambda: "waiting for the script of worker-0 to end" in run.output, "the reason")
    assert np.all(run.weights["w"] == 20)
    (tmp_path / "go").touch()
    assert not run.wait().events("restarted")
    assert (tmp_path / "thread").exists() and (tmp_path / "exit").exists()


def test_a_script_ends_its_own_processes_and_is_still_main_in_its_exit_handlers(script, tmp_path):
    code = """
        with multiprocessing.Pool(2) as pool:
            assert pool.map(abs, [-1]) == [1]
        multiprocessing.Process(target=time.sleep, args=[600], daemon=True).start()
        atexit.register(lambda: sys.modules["__main__"].hold is hold and Path("main").touch())
    """
    script(finally_=code).wait()
    assert (tmp_path / "main").exists()


def test_a_script_that_exits_on_sigterm_has_not_finished_the_job(script):
    handled = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)), os.kill(os.getpid(), signal.SIGTERM)"
    run = script(before=f"step.number == 15 and ({handled}, time.sleep(60))", cluster__recovery_timeout=1)
    assert saved_step(run.wait(1)) == 15 and not (run.out / "model.safetensors").exists()


@pytest.mark.slow
def test_a_resume_that_is_stopped_before_its_settings_are_checked_is_undone(script, launch, tmp_path):
    out = script().wait().out
    before = [(out / name).read_bytes() for name in ("job.yaml", "result.json")]
    (tmp_path / "train.py").write_text("import time; time.sleep(600)")
    resumed = launch(out, "--resume", out=out, train__batch=3)
    resumed.until(lambda status: status["state"] == "starting")
    resumed.process.send_signal(signal.SIGINT)
    resumed.wait(130)
    assert [(out / name).read_bytes() for name in ("job.yaml", "result.json")] == before


def test_the_chiefs_code_after_the_loop_outlives_the_chief(script, tmp_path):
    code = """
        if client.is_chief:
            Path("held").exists() or hold()
            Path("done").touch()
    """
    run = script(finally_=code, cluster__workers=2)
    until_held(run, tmp_path)
    os.kill(pid_of(run.until(lambda status: status["step"] == 20), "worker-0"), signal.SIGKILL)
    assert np.all(run.wait().weights["w"] == 20) and (tmp_path / "done").exists()


def test_the_job_goes_on_without_a_restarted_worker_whose_script_no_longer_starts(launch, tmp_path):
    (tmp_path / "picky.py").write_text(
        "import os, time, numpy as np, pscluster\n"
        "assert not os.path.exists('used'), 'the folder is not empty'\n"
        "client, sgd = pscluster.Client(), {'type': 'sgd'}\n"
        "client.register({'w': np.zeros(3, np.float32)}, samples=8, batch=8, steps=6, optimizer=sgd)\n"
        "while step := client.pull():\n"
        "    if step.number == 2 and client.is_chief and not os.path.exists('used'):\n"
        "        os.mkdir('used'), os.kill(os.getpid(), 9)\n"
        "    while step.number == 4 and 'abandoned' not in open('run/events.jsonl').read():\n"
        "        time.sleep(0.05)\n"
        "    client.push({'w': np.ones(3, np.float32)})\n"
    )
    run = launch(tmp_path / "picky.py", out=tmp_path / "run", cluster__workers=2, cluster__gpus="none").wait()
    assert run.result["steps"] == 6 and "the folder is not empty" in run.events("abandoned")[0]["text"]


def test_a_kill_at_the_same_step_again_and_again_ends_the_job(script):
    run = script(before="step.number == 10 and os.kill(os.getpid(), 9)", cluster__max_restarts=2).wait(1)
    assert "SIGKILL, without ever passing step 10" in run.result["reason"]
    assert run.output.count("] started") == 3


@pytest.mark.slow
def test_kills_at_ever_later_steps_do_not(script):
    marked = "os.path.exists(str(step.number))"
    kill = f"step.number % 4 or {marked} or (os.mkdir(str(step.number)), os.kill(os.getpid(), 9))"
    run = script(before=f"step.number and ({kill})", cluster__max_restarts=1).wait()
    assert len(run.events("restarted")) == 4 and np.all(run.weights["w"] == 20)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import time; time.sleep(600)", "for the script of worker-0 to join the job"),
        ("print('hello')", "never joined the job"),
        pytest.param(
            "import os; os._exit(0)", "worker-0 kept failing: exit status 0", marks=pytest.mark.slow
        ),
    ],
)
def test_a_script_that_never_joins_ends_the_job(launch, tmp_path, source, words):
    (tmp_path / "idle.py").write_text(source)
    patience = 6 if "sleep" in source else 60
    run = launch(tmp_path / "idle.py", cluster__start_timeout=patience).wait(2 if "hello" in source else 1)
    assert words in run.result["reason"]


@pytest.mark.slow
def test_a_new_coordinator_waits_for_a_lone_workers_long_step(script, tmp_path):
    run = script(before="step.number == 7 and hold()", cluster__stall_timeout=1)
    until_held(run, tmp_path)
    os.kill(pid_of(run.until(lambda status: status["step"] == 7), "coordinator"), signal.SIGKILL)
    run.until(lambda status: "only that worker has the model" in (status["waiting_for"] or ""))
    time.sleep(5)  # Past the four stalls that fail a job.
    (tmp_path / "go").touch()
    assert np.all(run.wait().weights["w"] == 20)
    assert run.events("coordinator") and run.output.count("] started") == 1


def test_a_job_that_has_lost_its_workers_saves_before_it_fails(script):
    run = script(steps=ENDLESS, checkpoint__every=0, cluster__servers=1, cluster__recovery_timeout=2)
    status = run.until_steps()
    os.kill(pid_of(status, "worker-0"), signal.SIGTERM)
    assert saved_step(run.wait(1)) >= status["step"] and "a worker to join" in run.result["reason"]


@pytest.fixture
def own_zookeeper(tmp_path):
    if reason := zookeeper.missing():
        pytest.skip(reason)
    server = zookeeper.ZooKeeper(tmp_path / "zookeeper")
    try:
        yield server.start()
    finally:
        server.stop()


def test_a_job_outlives_a_zookeeper_that_comes_back_empty_and_saves_without_one(
    script, own_zookeeper, tmp_path
):
    options = {"checkpoint__every": 0, "cluster__workers": 2, "cluster__zookeeper": own_zookeeper.address}
    run = script(steps=ENDLESS, before="time.sleep(0.01)", **options)
    status = run.until_steps()
    own_zookeeper.stop()
    (data,) = (tmp_path / "zookeeper").rglob("version-2")
    shutil.rmtree(data)
    own_zookeeper.start()
    os.kill(pid_of(status, "worker-1"), signal.SIGKILL)
    run.until(lambda now: now["view"] > status["view"] and [w["share"] for w in now["workers"]] == [3, 3])
    seen = run.until_steps()["step"]
    assert {view["source"] for view in run.events("view")[1:]} == {"servers"}

    own_zookeeper.stop()
    assert run.interrupt()[0] == saved_step(run) >= seen
