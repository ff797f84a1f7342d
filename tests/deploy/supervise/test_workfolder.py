"""What is sent to a host, and how its folder there comes to an end."""

import socket
import tempfile

from pscluster.deploy.hosts import sending
from pscluster.deploy.hosts.sending import pieces, sources
from pscluster.deploy.supervise.workfolder import WorkFolder


def test_only_small_sources_are_sent_and_no_runs_ticket(tmp_path):
    sent = ["job", "a.py", "pkg/b.json", "pkg/job.yaml", "pkg/logs/c.py"]
    kept = [
        "x.npy",
        "env/pyvenv.cfg",
        "env/c.py",
        "run/job.yaml",
        "run/.pscluster-run",
        "ticket.json",
        ".d.py",
    ]
    for name in sent + kept:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "huge.py").write_bytes(bytes(sending.MAX_SOURCE_BYTES + 1))
    notices = []
    assert sources(tmp_path / "job", notices) == {name: name.encode() for name in sent}
    assert ["huge.py is above 1 MiB" in notice for notice in notices] == [True]


def test_a_new_supervisor_dismisses_its_forerunner_and_clears_what_a_power_cut_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / f"pscluster-work-{socket.gethostname()}@gone-1@x" / "job").mkdir(parents=True)
    first, other, second = folders = [WorkFolder(tag) for tag in ("job-1", "job-10", "job-1")]
    assert (first.replaced, other.replaced, second.replaced) == (True, False, False)
    files = {"empty.py": b"", "a/long.py": bytes(range(256)) * 2000}
    for piece in pieces(files, {}):
        second.add(piece)
    assert {name: (second.path / name).read_bytes() for name in files} == files
    for folder in folders:
        folder.leave()
    assert not list(tmp_path.iterdir())


def test_a_scripts_file_comes_back_though_servers_were_added_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = WorkFolder("job")
    folder.seal()
    (folder.path / "tokenizer.json").write_text("{}")
    folder.seal()
    collected = repr(list(folder.collect()))
    folder.leave()
    assert "tokenizer.json" in collected
