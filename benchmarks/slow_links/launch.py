"""What the runs for loss and for time share: pscluster's job folder, and the two kills."""

import shutil
import signal
import time
from pathlib import Path

import psutil
import yaml

from tests.faults.audit import hit
from tests.harness import wait_until

HERE = Path(__file__).parent
VICTIMS = ("worker-1", "server-2")
PATIENCE = 1800


def write_job(folder, arguments, **sections):
    """Returns the job's path. Its folder has all that the script imports, since it travels to the hosts."""
    package = folder / "job/benchmarks/slow_links"
    package.mkdir(parents=True)
    for name in ("__init__.py", "task.py", "work.py"):
        shutil.copy(HERE / name, package)
    shutil.copy(HERE.parent / "__init__.py", package.parent)
    shutil.copy(HERE / "script.py", folder / "job")
    job = {"script": "script.py", "args": [str(word) for word in arguments], **sections}
    (folder / "job/job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job/job.yaml"


def kill_at(run, steps):
    """Kills a worker and then a server at these steps, and returns the steps at which they really died."""
    died = []
    for name, step in zip(VICTIMS, steps, strict=False):

        def status_then(step=step):
            time.sleep(0.3)
            assert run.process.poll() is None, f"the job ended before step {step}:\n{run.output}"
            status = run.status()
            return status if status and status["step"] >= step else None

        status = wait_until(status_then, lambda: run.output, PATIENCE)
        views = len(run.events("view"))
        pid = hit(status, name, signal.SIGKILL)
        wait_until(lambda pid=pid: not psutil.pid_exists(pid), f"{name} to die")
        wait_until(lambda views=views: len(run.events("view")) > views, f"a view without {name}")
        died.append(status["step"])
    return died
