"""The page in Chromium."""

import json
import re

import pytest

from tests.harness import PATIENCE, Process, command, pid_of, wait_until
from tests.psserver.monitor.rig import NASTY, event_file_curves, frozen, without_coordinator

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
    page.locator("#tiles dd").first.wait_for()


def assert_sound(page):
    assert not re.search(r"NaN|undefined|null|Infinity", page.inner_html("main") + page.inner_html("header"))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_it_shows_the_job(page, endpoint):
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
