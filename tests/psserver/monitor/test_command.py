"""`ps-status` and the launcher's display."""

import json
import re
import shutil
import signal
import socket

import pytest

from pscluster.common.errors import InputError, JobFailed
from pscluster.deploy.status.follow import WatchedJob
from tests.harness import ENDLESS, PATIENCE, command, small_job
from tests.psserver.monitor.rig import NASTY, Terminal, ps_status


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.out, tmp_path / "copy")


def test_an_ended_run(finished):
    shown = ps_status(finished.out)
    assert shown.returncode == 0 and shown.stdout.startswith("small: finished at step 100 of 100")
    assert re.search(r"^worker-1 .* stopped +100 +16 ", shown.stdout, re.MULTILINE)
    assert "limited the job" in shown.stdout
    watched = ps_status(finished.out, "--json", "--watch")
    assert watched.returncode == 0 and json.loads(watched.stdout)["metrics"] == finished.result["metrics"]


def test_a_run_that_left_only_a_result(folder):
    (folder / "status.json").write_text("{")
    (folder / "result.json").write_text('{"state": "failed", "steps": 7, "reason": "it kept failing"}')
    shown = ps_status(folder, "--watch")
    assert shown.returncode == 1
    assert "failed at step 7\ncheckpoint at step 100\nit kept failing" in shown.stdout


def test_a_status_of_another_shape(endpoint):
    endpoint.status["workers"] = [{"id": "worker-0"}]
    shown = ps_status(endpoint.url)
    assert shown.returncode == 1 and "use --json" in shown.stderr


def test_a_coordinator_that_does_not_answer():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        shown = ps_status(f"127.0.0.1:{closed.getsockname()[1]}", "--json")
    assert (shown.returncode, shown.stdout) == (1, "") and "does not answer at http://127" in shown.stderr


def test_a_killed_run_is_shown_the_ways_on(folder):
    (folder / "result.json").unlink()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (folder / "status_url").write_text(f"http://127.0.0.1:{closed.getsockname()[1]}")
        shown = ps_status(folder)
    assert shown.returncode == 1
    assert (
        f"`ps-status {folder} --report`" in shown.stderr and f"`ps-launch {folder} --resume`" in shown.stderr
    )


def test_another_job_on_the_port_is_never_shown(folder, endpoint):
    (folder / "result.json").unlink()
    (folder / "status_url").write_text(endpoint.url)
    assert WatchedJob(str(folder)).now()["state"] == "running"
    watch = WatchedJob(endpoint.url).follow()
    assert next(watch)["name"] == "small"
    endpoint.show(endpoint.status | {"job_id": "other-1", "name": "other"}, {})
    with pytest.raises(JobFailed, match="another job has its port"):
        WatchedJob(str(folder)).now()
    with pytest.raises(JobFailed, match="another job has its port"):
        for status in watch:
            assert status["name"] == "small"


def test_a_watch_gives_up_when_the_members_would(endpoint):
    endpoint.status["recovery_timeout"] = 0.1
    watch = WatchedJob(endpoint.url).follow()
    next(watch)
    endpoint.show({"state": "nonsense"}, {})
    with pytest.raises(JobFailed, match=r"gave up after 0\.1 s.*no pscluster coordinator"):
        list(watch)


@pytest.mark.parametrize("target", ["", "no/such", "ftp://x", "http://", "http://[", "x:99999", "a" * 5000])
def test_a_bad_target(target):
    with pytest.raises(InputError):
        WatchedJob(target)


def test_a_folder_that_is_no_run(tmp_path):
    shown = ps_status(tmp_path)
    assert shown.returncode == 2 and f"{tmp_path} is not a run's folder" in shown.stderr


def test_a_watch_on_a_terminal_redraws_and_keeps_names_as_text(endpoint, tmp_path, started):
    endpoint.status["name"] = endpoint.status["workers"][0]["host"] = NASTY
    started.append(terminal := Terminal([*command("status"), endpoint.url, "--watch"], tmp_path, 200))
    terminal.read(lambda text: "running at step 90" in text)
    endpoint.show(endpoint.status | {"state": "finished", "step": 100}, {})
    endpoint.finish(PATIENCE)
    text = terminal.read()
    assert terminal.process.wait(PATIENCE) == 0
    assert text.startswith('<img src=x onerror="window.hit=1">[red]"\\ ?[2Jé: finished at step 100')
    assert text.count("SAMPLES/S") == 1 and not terminal.screen.cursor.hidden


def test_the_launcher_draws_a_bar_on_a_terminal_and_clears_it(tmp_path, started):
    job = small_job(tmp_path, train={"steps": ENDLESS}, cluster={"workers": 1, "servers": 0})
    started.append(terminal := Terminal([*command("launch"), job, "--out", "run"], tmp_path, 60))
    bar = re.compile(rf"━.*step [1-9]\d*/{ENDLESS}.*…")  # Too long a line loses its end, not the bar.
    text = terminal.read(lambda text: "training from the start" in text and bar.search(text))
    assert bar.search(text.splitlines()[-1])
    terminal.process.send_signal(signal.SIGINT)
    text = terminal.read()
    assert terminal.process.wait(PATIENCE) == 130
    assert "interrupted at step" in text and "━" not in text and not terminal.screen.cursor.hidden


def test_the_launcher_prints_plain_lines_elsewhere(finished):
    assert not set(finished.output) & set("\x1b\r━")
    assert "\nstep 50: test accuracy" in finished.output and "\nfinished at step 100" in finished.output
