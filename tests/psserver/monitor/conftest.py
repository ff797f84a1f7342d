import json
import shutil

import pytest

from pscluster.psserver.monitor.web.endpoint import StatusEndpoint
from tests.harness import PATIENCE, Run, small_job


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A real run that has ended, with a test set. Its output did not go to a terminal."""
    folder = tmp_path_factory.mktemp("finished")
    data = {"test": {"inputs": "x.npy", "labels": "y.npy"}}
    job = small_job(folder, data=data, train={"test_every": 25}, cluster={"servers": 1})
    run = Run(job, folder / "run", cwd=folder)
    try:
        yield run.wait()
    finally:
        run.kill()


@pytest.fixture
def endpoint(finished):
    """A real endpoint in this process. It shows that run as if it were still going, for a test to edit."""
    status = json.loads((finished.out / "status.json").read_text()) | {"state": "running", "step": 90}
    points = [json.loads(line) for line in (finished.out / "metrics.jsonl").read_text().splitlines()]
    train, tests = [p for p in points if "loss" in p], [p for p in points if "loss" not in p]
    served = StatusEndpoint("127.0.0.1", 0, 0, "127.0.0.1")
    served.show(status, {"train": train, "test": tests, "events": finished.events()[:-1]})
    served.start()
    return served


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so it must not outlive its module."""
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=flags)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """Fails its test on a script error, on a request that leaves the endpoint, or on any of a report."""
    opened, faults = browser.new_page(), []
    opened.set_default_timeout(1000 * PATIENCE)
    opened.on("pageerror", faults.append)
    opened.on("console", lambda m: m.type == "error" and "net::ERR" not in m.text and faults.append(m.text))

    def check(request):
        is_live = not opened.url.startswith("file:") and request.url.startswith("http://127.0.0.1:")
        if not (is_live or request.is_navigation_request()):
            faults.append(request.url)

    opened.on("request", check)
    yield opened
    opened.close()
    assert not faults
