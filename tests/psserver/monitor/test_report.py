"""`ps-status --report`, and the report that a job leaves. test_dashboard.py opens such files in a browser."""

import json
import shutil
from pathlib import Path

import pytest

from pscluster.common.errors import InputError
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.status.report import MAX_EVENTS, MAX_RUNS, leave_report, report_runs
from pscluster.psserver.monitor.curves import MAX_POINTS
from tests.harness import reported
from tests.psserver.monitor.rig import ps_status, write_lines

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.out, tmp_path / "copy")


def report(*folders, out=None, tell=pytest.fail):
    return reported(report_runs([*map(str, folders)], out, tell))


def test_the_launcher_leaves_a_report_and_names_it(finished):
    assert finished.output.endswith(f"the report is {finished.out / 'report.html'}\n")
    (run,) = reported(finished.out / "report.html")
    assert (run["status"]["state"], run["status"]["metrics"]) == ("finished", finished.result["metrics"])
    assert [len(run["history"][name]) for name in ("train", "test")] == [100, 4]
    assert [event["text"] for event in run["history"]["events"]] == [e["text"] for e in finished.events()]


def test_the_command_says_where_it_wrote(folder, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = ps_status(finished.out, "copy/", "--report")
    assert (done.returncode, done.stdout) == (0, f"the report is {tmp_path / 'comparison.html'}\n")
    first, second = (run["label"] for run in reported(tmp_path / "comparison.html"))
    assert (first, second) == (f"{finished.out.parent.name}/run", f"{tmp_path.name}/copy")


def test_a_killed_run_with_torn_lines(tmp_path):
    """Of its earlier report, the folder has only the lines that mark it as one."""
    folder, told = shutil.copytree(FORMATS / "killed-1", tmp_path / "killed"), []
    (run,) = report(folder)
    status, last = run["status"], run["history"]["train"][-1]
    assert status["state"] == "no result" and "It was killed" in status["reason"]
    assert (status["step"], status["metrics"]["train_loss"]) == (last["step"], last["loss"])
    assert last["step_loss_min"] < last["loss"] < last["step_loss_max"]
    assert [(worker["id"], worker["state"]) for worker in status["workers"]] == [("worker-0", "unknown")]

    with (folder / "metrics.jsonl").open("a") as file:  # As a resume would, it goes on behind the torn line.
        file.write('{"step": 900, "x": 1}\n{"step": 901, "x": "one"}\n{"step": 902, "x": 2}\n')
    (folder / ".attach.json").write_text('{"secret": "hush-hush"}')
    (run,) = report(folder, tell=told.append)
    assert run["status"]["step"] == 902 and "ps-launch --attach killed" in run["status"]["reason"]
    assert len(told) == 1 and "and 1 more cannot be read" in told[0]
    assert "hush-hush" not in (folder / "report.html").read_text()


def test_a_job_that_still_runs(folder, endpoint):
    (folder / "result.json").unlink()
    (folder / "status_url").write_text(endpoint.url)
    (run,) = report(folder)
    assert (run["status"]["state"], run["status"]["step"]) == ("running", 90)


def test_a_long_run_has_a_bounded_report_that_keeps_its_faults(folder):
    write_lines(folder / "metrics.jsonl", ({"step": n, "x": n % 97 / 7} for n in range(30_000)))
    events = [{"time": n, "kind": "checkpoint", "text": "saved", "step": n} for n in range(1, 5000)]
    write_lines(folder / "events.jsonl", [{"time": 0, "kind": "left", "text": "x" * 10**6}, *events])
    (run,) = report(folder)
    assert len(run["history"]["test"]) <= MAX_POINTS and (folder / "report.html").stat().st_size < 250_000
    assert run["history"]["events"][0]["kind"] == "left" and run["events_left_out"] == 4999 - MAX_EVENTS


def test_no_other_file_is_replaced_and_the_job_does_not_mind(folder, tmp_path):
    (folder / "report.html").write_text("my notes")
    with pytest.raises(InputError, match=r"not a report of pscluster's.*--out FILE"):
        report(folder)
    assert leave_report(RunFolder(folder)).startswith("the report was not written: ")
    assert (folder / "report.html").read_text() == "my notes"
    assert report(folder, out=tmp_path / "elsewhere.html")[0]["label"] == "copy"
    with pytest.raises(InputError, match=r"cannot write .*No such file"):
        report(folder, out=tmp_path / "no" / "such.html")


def test_bad_runs(folder, tmp_path):
    cases = [
        ([tmp_path], "is not a run's folder"),
        (["http://127.0.0.1:1"], "needs a run's folder"),
        ([folder, f"{folder}/"], "is named twice"),
        ([folder] * (MAX_RUNS + 1), f"up to {MAX_RUNS} runs"),
    ]
    for targets, words in cases:
        with pytest.raises(InputError, match=words):
            report(*targets, out=tmp_path / "out.html")
    for text in ("{", "[" * 100_000, '{"state": "Done"}', json.dumps({"state": "failed", "metrics": [1]})):
        (folder / "result.json").write_text(text)
        with pytest.raises(InputError, match=r"result\.json is damaged"):
            report(folder, out=tmp_path / "out.html")
    assert not (tmp_path / "out.html").exists()


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        (["--report", "--watch"], "drop --watch"),
        (["--out", "x"], "needs --report"),
        (["b"], "needs --report"),
    ],
)
def test_options_that_do_not_go_together(words, cure):
    done = ps_status("a", *words)
    assert done.returncode == 2 and cure in done.stderr
