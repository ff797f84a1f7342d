import gzip
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from pscluster.common.spec.data import RemoteFile
from pscluster.worker.data.fetch import download
from tests.worker.data.conftest import read, refusal

BODY = b"a,y\n5,0\n6,1\n"
SHA256 = hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """The first part of a path says how to behave."""

    def do_GET(self):
        self.server.requests.append(self.path)
        manner = self.path.split("/")[1]
        if manner == "silent":
            self.server.finished.wait(30)
            return
        self.send_response({"gone": 404, "moved": 302}.get(manner, 200))
        if manner == "packed":
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Location", "/good/a.csv")
        self.send_header("Content-Length", str(2**60 if manner == "huge" else len(BODY)))
        self.end_headers()
        self.wfile.write({"cut": BODY[:5], "altered": BODY.upper()}.get(manner, BODY))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.finished = [], threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.finished.set()
        server.shutdown()
        thread.join()


def source(server, *manners, **checksum):
    urls = [f"http://127.0.0.1:{server.server_port}/{manner}/a.csv" for manner in manners]
    return {"path": {"url": urls, **(checksum or {"sha256": SHA256})}, "label": "y"}


@pytest.mark.parametrize("checksum", [{"sha256": SHA256.upper()}, {"md5": hashlib.md5(BODY).hexdigest()}])
def test_a_file_is_fetched_once(server, checksum):
    for _ in range(2):
        assert read(source(server, "good", **checksum))[1][0].tolist() == [[5], [6]]
    assert server.requests == ["/good/a.csv"]


def test_concurrent_fetches_share_one_download(server):
    remote = RemoteFile(**source(server, "good")["path"])
    with ThreadPoolExecutor(6) as pool:
        contents = set(pool.map(lambda _: download.fetch(remote).read_bytes(), range(6)))
    assert (contents, len(server.requests)) == ({BODY}, 1)


def test_the_bytes_are_kept_as_served_whatever_encoding_the_server_claims(server):
    assert download.fetch(RemoteFile(**source(server, "packed")["path"])).read_bytes() == BODY


def test_mirrors_are_tried_in_order(server):
    assert read(source(server, "gone", "cut", "altered", "moved"))[0].train_samples == 2
    assert [path.split("/")[1] for path in server.requests] == ["gone", "cut", "altered", "moved", "good"]


@pytest.mark.parametrize(
    ("manner", "limits", "message"),
    [
        ("gone", {}, "HTTP 404"),
        ("cut", {}, "closed after 5 of 12 bytes"),
        ("altered", {}, f"the job expects {SHA256}"),
        ("huge", {}, "no room"),
        ("silent", {"SILENCE_SECONDS": 0.05}, "timed out"),
        ("good", {"GRACE_SECONDS": -1}, "slower than"),
    ],
)
def test_a_failed_download_leaves_nothing(server, monkeypatch, manner, limits, message):
    for name, value in limits.items():
        monkeypatch.setattr(download, name, value)
    assert message in refusal(source(server, manner))
    assert [path.name for path in Path("cache").rglob("*") if path.is_file()] == [".lock"]


def test_an_unwritable_cache_names_the_cure(server):
    Path("cache").write_text("a file in the way")
    assert "set PSCLUSTER_CACHE" in refusal(source(server, "good"))


def test_a_folder_stands_in_for_the_download(server):
    assert "is not a folder" in refusal(source(server, "good"), folder="mine")
    Path("mine").mkdir()
    assert "holds none of the job's files" in refusal(source(server, "good"), folder="mine")
    Path("mine/a.csv.gz").write_bytes(gzip.compress(BODY))
    assert read(source(server, "good"), folder="mine")[0].train_samples == 2
    assert server.requests == []
