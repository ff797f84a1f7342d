"""Runs the real commands as a user would, and checks that they leave nothing behind."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import yaml
from safetensors.numpy import load_file

from pscluster.deploy.status.client import fetch_status

MARK = "PSCLUSTER_TEST_MARK"
PATIENCE = 90
"""Seconds; a deadline against hangs, not a measure of speed."""
ENDLESS = 10**9


def command(name):
    """`ps-NAME`, also where the package is on the path but not installed."""
    script = Path(sys.executable).with_name(f"ps-{name}")
    return [str(script)] if script.exists() else [sys.executable, "-m", f"pscluster.deploy.cli.{name}"]


def wait_until(condition, what, seconds=PATIENCE):
    """Returns the first true value of `condition()`. `what` may be a function, for a fuller report."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


def marked_processes(mark):
    """The living processes that inherited this mark in their environment."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                found.append(process)
    return found


def small_job(folder, samples=101, **sections):
    """Writes a job and its data, and returns the job's path. `sections` are merged into the defaults.

    The first tensor is above 64 KiB, so ZeroMQ lends rather than copies it. The net is smooth and the
    labels are noise, so rounding does not grow, while one lost or repeated step shows.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(5)
    np.save(folder / "x.npy", random.normal(size=(samples, 96)).astype(np.float32))
    np.save(folder / "y.npy", random.integers(0, 4, samples))
    job = {
        "name": "small",
        "model": {
            "layers": [
                {"type": "dense", "name": "fc1", "units": 768},
                {"type": "tanh"},
                {"type": "dense", "name": "fc2", "units": 4},
            ]
        },
        "data": {"train": {"inputs": "x.npy", "labels": "y.npy"}},
        "train": {"steps": 100, "batch": 32, "seed": 3},
        "optimizer": {"type": "sgd", "lr": 0.002, "momentum": 0.9},
        "cluster": {"workers": 2, "servers": 2, "gpus": "none"},
    }
    for name, section in sections.items():
        replace = not isinstance(section, dict) or "type" in section
        job[name] = section if replace else {**job.get(name, {}), **section}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


class Process:
    """A command whose output goes to a file, and whose descendants can all be found again."""

    def __init__(self, argv, cwd, env=None):
        self.mark = secrets.token_hex(8)
        self._log = Path(cwd) / f"output-{self.mark}.txt"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in argv],
                cwd=cwd,
                env={**os.environ, MARK: self.mark, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)],
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait(self, expected=0, seconds=PATIENCE):
        """Checks the exit status, and that no process of the job is left ten seconds later."""
        wait_until(lambda: self.process.poll() is not None, lambda: f"the exit:\n{self.output}", seconds)
        assert self.process.returncode == expected, self.output
        wait_until(lambda: not marked_processes(self.mark), "the job's processes to end", 10)
        return self

    def kill(self):
        for process in marked_processes(self.mark):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()


class Run(Process):
    """`ps-launch JOB --out OUT`. `prefix` is a command that it runs under."""

    def __init__(self, job, out, *arguments, cwd, env=None, prefix=(), script_args=(), **overrides):
        self.out = Path(out)
        sets = [
            word
            for key, value in overrides.items()
            for word in ("--set", f"{key.replace('__', '.')}={value}")
        ]
        words = [job, "--out", out, *arguments, *sets, *(["--", *script_args] if script_args else [])]
        super().__init__([*prefix, *command("launch"), *words], cwd, env)

    @property
    def url(self):
        return (self.out / "status_url").read_text().strip()

    def status(self):
        """None while no coordinator answers."""
        with contextlib.suppress(OSError):
            return fetch_status(self.url, 1)

    def until(self, condition, what="a status", seconds=PATIENCE):
        """The first status for which `condition` holds."""

        def check():
            assert self.process.poll() is None, f"the job ended before {what}:\n{self.output}"
            status = self.status()
            return status if status and condition(status) else None

        return wait_until(check, lambda: f"{what}:\n{self.output}\n{self.status()}", seconds)

    def until_steps(self, more=5):
        """Waits until the job runs and has taken some more steps."""
        start = self.until(lambda status: status["state"] == "running", "it runs")["step"]
        return self.until(lambda s: s["state"] == "running" and s["step"] >= start + more, "more steps")

    def interrupt(self, seconds=PATIENCE):
        """Ctrl-C. Returns the step of the checkpoint that it saved, and that checkpoint's weights."""
        self.process.send_signal(signal.SIGINT)
        step = self.wait(130, seconds).result["steps"]
        return step, load_file(self.out / "checkpoints" / f"step-{step:08d}" / "model.safetensors")

    def events(self, kind=None):
        path = self.out / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if kind in (None, event["kind"])]

    @property
    def result(self):
        return json.loads((self.out / "result.json").read_text())

    @property
    def weights(self):
        return load_file(self.out / "model.safetensors")


def reported(path):
    """The runs that a report holds."""
    return json.loads(Path(path).read_bytes().partition(b'id="stored">')[2].partition(b"</script>")[0])


def pid_of(status, name):
    members = [status["coordinator"], *status["workers"], *status["servers"]]
    return next(m["pid"] for m in members if m["id"] == name and m.get("state") not in ("lost", "left"))


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance, err_msg=name)
