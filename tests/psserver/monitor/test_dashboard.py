"""The page in Chromium."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from pscluster.deploy.membership.tickets import TICKET
from pscluster.deploy.status.report import report_runs
from tests.harness import PATIENCE, Process, command, pid_of, wait_until
from tests.psserver.monitor import logging_script
from tests.psserver.monitor.rig import NASTY, event_file_curves, frozen, without_coordinator, write_lines

PACED = """
import os, time, numpy as np, pscluster
w, client = np.zeros(4, np.float32), pscluster.Client()
client.register({"w": w}, samples=8, batch=4, steps=1500, optimizer={"type": "sgd"})
while client.pull():
    time.sleep(0 if os.path.exists("hurry") else 0.1)
    client.push({"w": w}, loss=1.0)
"""


def wait_for_state(page, state):
    page.locator("#state", has_text=state).wait_for()


def visit(page, url):
    page.goto(url)
    page.locator("main").wait_for()


def assert_sound(page):
    assert not re.search(r"NaN|undefined|null|Infinity", page.inner_html("main") + page.inner_html("header"))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def chart(page, name):
    return page.locator(f'[data-name="{name}"]')


def labels(page, name):
    """The labels of a chart's vertical axis, from the bottom. They are distinct, and none is cut off."""
    marks = chart(page, name).locator("text.value")
    marks.first.wait_for()
    assert marks.evaluate_all("marks => marks.every(mark => mark.getBBox().x >= 0)")
    texts = marks.all_text_contents()
    assert 2 <= len(texts) == len(set(texts)) <= 9
    return texts


def reading(page, name, across, height):
    """Points at a chart's frame, given parts of its width and its height, and returns what it says."""
    lines = chart(page, name).locator("svg > line:not(.change)")
    lines.first.wait_for(state="attached")
    chart(page, name).evaluate("card => card.scrollIntoView({block: 'center'})")
    bottom, top = lines.first.bounding_box(), lines.last.bounding_box()
    page.mouse.move(top["x"] + across * top["width"], bottom["y"] + height * (top["y"] - bottom["y"]))
    return chart(page, name).locator(".reading").inner_text().strip()


def test_it_shows_the_job(page, endpoint):
    clock = {"loading": 0.1, "computing": 0.2, "exchanging": 0.05, "waiting": 0.0, "script": 0.65}
    endpoint.status["workers"][0]["clock"], endpoint.status["workers"][1]["clock"] = clock, None
    endpoint.status["seconds_left"] = 3725
    endpoint.status["tables"] = [
        {"name": "users", "dim": 32, "optimizer": "adam", "rows": 2000, "bytes": 800000}
    ]
    visit(page, endpoint.url)
    tiles = " ".join(page.inner_text("#tiles").split())
    assert "Step 90 of 100 Time left 1 h 2 min" in tiles
    assert f"Test accuracy {endpoint.status['metrics']['test_accuracy']:.2%}" in tiles
    assert page.inner_text("#limit") == endpoint.status["limit"]
    assert [page.locator(f"#{role} tbody .bar").count() for role in ("workers", "servers")] == [2, 1]
    widths = page.evaluate("[...document.querySelectorAll('#workers .bar i')].map(part => part.offsetWidth)")
    assert [width / sum(widths) for width in widths] == pytest.approx([*clock.values()], abs=0.01)
    assert page.inner_text("#workers .meter").split() == ["20%", "65%", "between", "steps", "65%"]
    assert page.inner_text("#tables tbody").split() == ["users", "adam", "32", "2,000", "800", "kB"]
    assert page.locator("[data-name=train_loss] path.first:not(.raw)").get_attribute("d").count("L") == 99
    assert page.locator("[data-name=test_accuracy] circle").count() == 4
    page.hover("[data-name=test_accuracy] svg")
    assert "% at 50" in page.inner_text("[data-name=test_accuracy] .reading")
    assert "test accuracy" not in page.inner_text("#events")
    page.check("#routine")
    assert "test accuracy" in page.inner_text("#events")
    assert_sound(page)
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light

    endpoint.show(endpoint.status, endpoint.history | {"test": endpoint.history["test"][:2]})  # A rollback.
    page.locator("[data-name=test_accuracy] circle").nth(2).wait_for(state="detached")


def test_a_hundred_members_with_odd_names_in_a_narrow_window(page, endpoint):
    status = endpoint.status
    for role in ("workers", "servers"):
        status[role] = [status[role][0] | {"id": f"{n}{NASTY}", "host": NASTY * 5} for n in range(100)]
    status |= {"name": NASTY + "x" * 200, "limit": NASTY, "metrics": {NASTY: 1e300}}
    endpoint.history["events"].append({"time": 0, "kind": NASTY, "text": NASTY * 20})
    page.set_viewport_size({"width": 340, "height": 700})
    visit(page, endpoint.url)
    assert page.locator("tbody tr").count() == 200
    assert page.text_content("#limit") == NASTY
    assert page.locator("img").count() == 0 and page.evaluate("window.hit") is None
    assert_sound(page)


@pytest.mark.slow
def test_a_lone_worker_with_no_accuracy_and_losses_that_are_null_flat_or_huge(page, endpoint):
    endpoint.status |= {"workers": endpoint.status["workers"][:1], "servers": [], "steps": None}
    endpoint.status |= {"metrics": {"train_loss": None}, "limit": None}
    for losses in ([], [None], [0.0], [-2.0, -2.0], [1e-30, None, 3e38]):
        train = [{"step": n, "loss": loss, "samples_per_second": 0} for n, loss in enumerate(losses, 1)]
        tests = [{"step": 1, "test_loss": None}] if losses else []
        endpoint.history = {"train": train, "test": tests, "events": []}
        visit(page, endpoint.url)
        assert (
            page.is_hidden("[data-name=test_accuracy]")
            and page.is_hidden("#servers")
            and page.is_hidden("#tables")
        )
        assert "not finite" in page.inner_text("#tiles")
        assert page.locator("[data-name=train_loss] circle").count() == sum(
            loss is not None for loss in losses
        )
        assert_sound(page)


def test_watchers_follow_a_real_job_through_a_coordinators_death_to_its_end(page, tmp_path, launch, started):
    (tmp_path / "paced.py").write_text(PACED)
    cluster = {"workers": 2, "servers": 1, "gpus": "none", "session_timeout": 60, "stall_timeout": PATIENCE}
    run = launch(tmp_path / "paced.py", **{f"cluster__{key}": value for key, value in cluster.items()})
    status = run.until(lambda s: "train_loss" in s["metrics"], "a loss")
    with frozen(pid_of(status, "worker-0")):  # So that the job cannot end yet.
        (tmp_path / "hurry").touch()
        watches = [
            Process([*command("status"), at, "--watch", "--json"], tmp_path) for at in (run.url, run.out)
        ]
        started += watches
        visit(page, run.url)
        wait_until(lambda: all("job_id" in watch.output for watch in watches), "the watches to begin")
        page.locator("#limit", has_text="The job is waiting for").wait_for()
        assert run.status()["samples_per_second"] == 0
        with without_coordinator(status):
            wait_for_state(page, "no answer")
            assert page.is_visible("#notice") and page.is_visible("#workers")
            wait_until(lambda: all("does not answer" in watch.output for watch in watches), "the silence")
        page.locator("#events", has_text="took over").wait_for()
        wait_until(lambda: all("took over" in watch.output for watch in watches), "the watches to go on")
    run.wait()
    wait_for_state(page, "finished")
    assert page.is_hidden("#notice") and "1,500 of 1,500" in page.inner_text("#tiles")
    assert_sound(page)
    for watch in watches:
        assert json.loads(watch.wait().output.splitlines()[-1])["state"] == "finished"
    steps = [step for step, _ in event_file_curves(run.out / "tensorboard")["train/loss"]]
    assert steps == sorted(set(steps)) and (steps[0], steps[-1]) == (1, 1500)


def assert_true_curves(page):
    """Checks the charts of `logging_script`, whose last step is 4,500."""
    page.locator('#charts:not([aria-busy="true"])').wait_for()
    assert labels(page, "tiny") == ["-2e-4", "-1.8e-4", "-1.6e-4", "-1.4e-4", "-1.2e-4"]
    assert labels(page, "huge") == ["1.24e15", "1.26e15", "1.28e15", "1.3e15", "1.32e15"]
    assert labels(page, "rate") == ["2.99985e-4", "2.9999e-4", "2.99995e-4", "3e-4"]
    assert reading(page, "rate", 0, 1) == "3e-4 at 0"
    assert reading(page, "rate", 0.5, 0.5).startswith("2.9999")
    assert "Test accuracy 85 Val accuracy 85.00%" in " ".join(page.inner_text("#tiles").split())
    assert labels(page, "test_accuracy")[-1] == "100" and labels(page, "val_accuracy")[-1] == "95%"
    for step in (701, 2222, 3903):
        assert reading(page, "spiky", step / 4500, 0.9) == f"9 at {step:,}"
    for step in (1501, 3001):
        assert reading(page, "lone", step / 4500, 1.05) == f"not finite at {step:,}"
    assert chart(page, "lone").locator("path.cross").get_attribute("d").count("M") == 2
    assert "(1 to 30) at 2,505" in reading(page, "train_loss", 2505 / 4500, 1)
    name = logging_script.LONG_NAME
    assert labels(page, name) == ["10", "100", "1,000", "10,000", "100,000"]
    assert reading(page, name, 0, 0.92) == "47,000 at 0" and reading(page, name, 1, 0.1).startswith("32 at")
    title = chart(page, name).locator("h2")
    assert name in title.inner_text() and title.evaluate("title => title.scrollWidth <= title.clientWidth")


def assert_failed(page):
    assert "ValueError: </script><img" in page.inner_text("#outcome")
    page.click("#traceback summary")
    assert 'logging_script.py", line' in page.inner_text("#traceback pre")
    assert page.locator("img").count() == 0 and page.evaluate("window.hit") is None
    assert re.fullmatch(r"20\d\d-\d\d-\d\d \d\d:\d\d:\d\d", page.inner_text("#events time"))
    assert "interrupted at step" in page.inner_text("#events") and "worker-0" in page.inner_text("#workers")
    assert_true_curves(page)
    assert_sound(page)


def test_a_tab_follows_a_stop_and_a_resume_to_a_failure_and_the_report_keeps_it(page, launch, tmp_path):
    run = launch(logging_script.__file__, cluster__workers=1, cluster__gpus="none", cluster__max_restarts=0)
    run.until_steps(1)
    visit(page, run.url)
    secret = json.loads((run.out / TICKET).read_text())["secret"]
    run.process.send_signal(signal.SIGINT)
    wait_for_state(page, "interrupted")
    report = run.out / "report.html"
    assert str(report) in page.inner_text("#report")
    assert f"the report is {report}" in run.wait(130).output and secret not in report.read_text()

    resumed = launch(run.out, "--resume", out=run.out)
    wait_for_state(page, "running")
    assert not report.exists()
    (tmp_path / "hurry").touch()
    wait_for_state(page, "failed")
    resumed.wait(1)
    assert page.is_hidden("#notice")
    assert_failed(page)

    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, report.as_uri())
    assert_failed(page)


def test_a_tab_does_not_take_another_job_for_its_own(page, endpoint):
    endpoint.run = {"id": "first"}
    visit(page, endpoint.url)
    endpoint.run = {"id": "second"}
    endpoint.show(endpoint.status | {"name": "other", "job_id": "other-1"}, endpoint.history)
    page.locator("#notice", has_text="Another job").wait_for()
    assert page.inner_text("#name") == "small"


def test_axes_of_any_size_and_sign(page, finished, tmp_path):
    largest = 1.7976931348623157e308
    curves = {
        "zero": ([0, 0], ["0", "1"]),
        "flat": ([-7.0, -7.000000000000001], ["-8", "-6"]),
        "close": ([1e15, 1e15 + 4000], ["1e15", "1.000000000004e15"]),
        "widest": ([-largest, largest], ["-2e308", "2e308"]),
        "flat_and_largest": ([largest], ["1.6e308", "1.8e308"]),
        "least": ([5e-324, 1e-323], ["0", "1e-320"]),
        "decades": ([1e-300, 1, 1e300], ["1e-300", "1e300"]),
        "negative": ([-47_000, -40, -32], ["-100,000", "-10"]),
        "signs": ([0, -1, 2, 3, 1e4], ["-1", "10,000"]),
        "counter": ([*range(1, 1001, 9)], ["0", "1,000"]),
        "full_accuracy": ([1, 1], ["90%", "100%"]),
        "constructor": ([1, None, 2], ["1", "2"]),
        "__proto__": ([1, 2], ["1", "2"]),
    }
    folder = shutil.copytree(finished.out, tmp_path / "run")
    points = [{name: own[n] for name, (own, _) in curves.items() if n < len(own)} for n in range(200)]
    write_lines(folder / "metrics.jsonl", (own | {"step": n, "void": None} for n, own in enumerate(points)))
    visit(page, report_runs([str(folder)], None, pytest.fail).as_uri())
    for name, (_, ends) in curves.items():
        texts = labels(page, name)
        assert [texts[0], texts[-1]] == ends, name
        box = (
            chart(page, name)
            .locator("path.line")
            .evaluate("path => [path.getBBox().y, path.getBBox().height]")
        )
        assert 15 < box[0] <= sum(box) < 187, name
    assert "no finite value" in chart(page, "void").inner_text()
    assert_sound(page)


def test_runs_of_every_release_lie_over_each_other(page, finished, tmp_path):
    formats = Path(__file__).parents[2] / "formats"
    stored = [
        shutil.copytree(path.parent, tmp_path / path.parent.name) for path in formats.glob("*/events.jsonl")
    ]
    names = ["run-1", "killed-1", "run-3", "script-1", "script-3", "script-4"]
    assert {path.name for path in stored} >= set(names)
    odd = shutil.copytree(finished.out, tmp_path / NASTY.replace("\n", ""))
    paths = [str(odd), *(str(tmp_path / name) for name in names)]
    visit(page, report_runs(paths, tmp_path / "all.html", pytest.fail).as_uri())
    assert page.locator("#runs label").all_text_contents() == [odd.name, *names]
    colour = "items => items.map(item => getComputedStyle(item).getPropertyValue('--tone'))"
    lines = chart(page, "train_loss").locator("path.line").evaluate_all(colour)
    assert len(set(lines)) == 3 and lines == page.locator("#runs .stroke").evaluate_all(colour)[:3]
    assert re.search(r"^run-1 2\.686 at 1$", reading(page, "train_loss", 0, 1), re.MULTILINE)
    for name in names:
        page.locator("#runs label", has_text=name).click()
        assert page.inner_text("#state") == ("no result" if name == "killed-1" else "finished")
        assert "worker-0" in page.inner_text("#workers") and "starts" in page.inner_text("#events")
        assert_sound(page)
    assert page.locator("img").count() == 0
