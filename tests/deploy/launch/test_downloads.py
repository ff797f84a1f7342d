"""What every worker's script downloads is fetched once a host."""

import hashlib
import io
import os
import shutil
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness import pid_of, wait_until

BODY = bytes(range(256)) * 2000
SCRIPT = """
import hashlib, os, subprocess, sys, time, urllib.request
import numpy as np
import pscluster

url, path = sys.argv[1], "data.bin"
print("at the top")
{fetch}
with open(path, "rb") as file:
    print("read", hashlib.sha256(file.read()).hexdigest())
w, client = np.zeros(4, np.float32), pscluster.Client()
client.register(dict(w=w), samples=60, batch=6, steps=3)
while client.pull():
    client.push(dict(w=w))
"""
LOOK_THEN_FETCH = """
if not os.path.exists(path):
    time.sleep(0.3)  # All workers have looked by now.
    urllib.request.urlretrieve(url, path)
"""
IN_MEMORY = "data = urllib.request.urlopen(url).read(); open(path, 'wb').write(data)"
FETCHES = {
    "a late reader": """
try:
    os.mkdir("first")
except FileExistsError:
    while not os.path.exists(path):
        time.sleep(0.01)
else:
    urllib.request.urlretrieve(url, path)
""",
    "opened first": """
import requests
if not os.path.exists(path):
    with open(path, "wb") as file:
        time.sleep(0.3)
        file.write(requests.get(url).content)
""",
    "in a thread": """
from concurrent.futures import ThreadPoolExecutor
if not os.path.exists(path):
    time.sleep(0.3)
    try:
        ThreadPoolExecutor().submit(urllib.request.urlretrieve, url, path).result()
    except BaseException:
        time.sleep(0.3)
        if os.path.exists(path):
            os.remove(path)
        raise
""",
    "curl": """
if not os.path.exists(path):
    time.sleep(0.3)
    subprocess.run(["curl", "-so", path, url], check=True)
""",
    "torch.hub": """
import torch
torch.hub.load_state_dict_from_url(url, ".", file_name=path, progress=False)
""",
    "the hub": """
import huggingface_hub
path = huggingface_hub.hf_hub_download("a/b", path, endpoint=url, cache_dir="hub", token=False)
""",
}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.send_header("ETag", '"e"')
        self.send_header("X-Repo-Commit", "c" * 40)
        self.end_headers()

    def do_GET(self):
        server, size = self.server, -(-len(self.server.body) // 20)
        if "/api/" in self.path:
            return self.send_error(404)
        server.gets += 1
        stalls = server.gets <= server.stalls
        self.do_HEAD()
        for part in range(20):
            if stalls and part == 10:
                return server.closing.wait()
            self.wfile.write(server.body[part * size : (part + 1) * size])
            time.sleep(server.seconds / 20)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """It counts its `gets`, takes `seconds` over each, and stops half-way through the first `stalls`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.body, own.gets, own.stalls, own.seconds, own.closing = BODY, 0, 0, 1.0, threading.Event()
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield own
        own.closing.set()
        own.shutdown()


@pytest.fixture
def fetching(launch, server, tmp_path):
    def start(fetch, workers=3, **options):
        (tmp_path / "train.py").write_text(SCRIPT.format(fetch=fetch))
        (tmp_path / "tmp").mkdir(exist_ok=True)
        env = {"TMPDIR": str(tmp_path / "tmp"), "no_proxy": "*", "NO_PROXY": "*", "HF_HOME": str(tmp_path)}
        options |= {"cluster__workers": workers, "cluster__gpus": "none", "env": env}
        return launch("train.py", args=f"http://127.0.0.1:{server.server_port}", **options)

    return start


def whole_reads(run, server):
    """Checks that nothing but the whole file was read, and returns how often."""
    reads = [line.split()[-1] for line in run.output.splitlines() if "] read " in line]
    assert set(reads) == {hashlib.sha256(server.body).hexdigest()}, run.output
    assert "Traceback" not in run.output
    return len(reads)


def test_three_workers_download_once_and_a_second_job_waits_for_nothing(fetching, server, tmp_path):
    run = fetching(LOOK_THEN_FETCH, cluster__max_restarts=0).wait()
    assert (server.gets, whole_reads(run, server)) == (1, 3)
    assert run.output.count("which downloads for this host") == 2
    assert not list((tmp_path / "tmp").glob("pscluster-*"))

    run = fetching(LOOK_THEN_FETCH, 2).wait()
    assert (server.gets, whole_reads(run, server), run.output.count("at the top")) == (1, 2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("way", FETCHES)
def test_other_ways_to_download(way, fetching, server):
    if way == "curl" and not shutil.which("curl"):
        pytest.skip("needs curl")
    if way == "torch.hub":
        torch = pytest.importorskip("torch")
        torch.save({"w": torch.ones(10_000)}, saved := io.BytesIO())
        server.body = saved.getvalue()
    run = fetching(FETCHES[way], 2, cluster__max_restarts=0).wait()
    assert (server.gets, whole_reads(run, server)) == (1, 2)
    assert way != "the hub" or not run.events("restarted")


@pytest.mark.slow
def test_workers_that_never_look_take_turns(fetching, server):
    run = fetching("urllib.request.urlretrieve(url, path)").wait()
    assert (server.gets, whole_reads(run, server)) == (3, 3)


@pytest.mark.slow
def test_a_connection_that_fetches_no_file_restarts_nobody(fetching, server, tmp_path):
    (tmp_path / "data.bin").write_bytes(BODY)
    run = fetching("urllib.request.urlopen(url).read()").wait()
    assert (server.gets, whole_reads(run, server), run.output.count("at the top")) == (3, 3, 3)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_killed_workers_half_of_a_file_is_set_aside(workers, fetching, server, tmp_path):
    server.stalls, half = 1, tmp_path / "data.bin"
    run = fetching(LOOK_THEN_FETCH, workers)
    wait_until(lambda: half.exists() and half.stat().st_size > len(BODY) // 3, "half of the file")
    first = "worker-1" if "waiting for worker-1" in run.output else "worker-0"
    os.kill(pid_of(run.until(lambda status: len(status["workers"]) == workers), first), signal.SIGKILL)
    assert (whole_reads(run.wait(), server), server.gets) == (workers, 2)
    assert 0 < (tmp_path / "data.bin.unfinished").stat().st_size < len(BODY)


@pytest.mark.slow
def test_a_download_that_stands_still_fails_the_job(fetching, server):
    server.stalls = 9
    run = fetching(LOOK_THEN_FETCH, 2, cluster__start_timeout=6).wait(1)
    assert "cluster.start_timeout" in run.result["reason"] and "] read " not in run.output


@pytest.mark.slow
@pytest.mark.parametrize("way", ["urllib", "in memory", "the hub"])
def test_a_download_that_moves_may_take_longer_than_the_start_timeout(way, fetching, server):
    in_memory = LOOK_THEN_FETCH.replace("urllib.request.urlretrieve(url, path)", IN_MEMORY)
    fetch, server.seconds = {"urllib": LOOK_THEN_FETCH, "in memory": in_memory, **FETCHES}[way], 20
    run = fetching(fetch, 2, cluster__start_timeout=12)
    status = run.until(lambda status: "to finish a download" in (status["waiting_for"] or ""))
    assert "downloading" in [worker["state"] for worker in status["workers"]]
    assert (whole_reads(run.wait(), server), server.gets) == (2, 1)
