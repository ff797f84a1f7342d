"""The ZooKeeper that a launcher starts for one job."""

import contextlib
import os
import tempfile

import psutil
import pytest
from kazoo.client import KazooClient

from pscluster.deploy.membership.private_zookeeper import find, private_zookeeper
from tests.harness import PATIENCE, wait_until
from tests.testbed import zookeeper


@pytest.mark.skipif(bool(zookeeper.missing()), reason=zookeeper.missing() or "")
def test_it_is_restarted_with_its_znodes_and_then_removed(tmp_path, monkeypatch):
    temporary = tempfile.mkdtemp(dir=tmp_path)
    monkeypatch.setenv("TMPDIR", temporary)
    with private_zookeeper(find(), "127.0.0.1", 4, tmp_path / "log") as address:
        client = KazooClient(address)
        try:
            client.start(PATIENCE)
            client.create("/kept", b"1")
            [keeper] = [
                child for child in psutil.Process().children() if "private_zookeeper" in str(child.cmdline())
            ]
            [first] = keeper.children()
            first.kill()
            wait_until(
                lambda: "ended with status -9" in (tmp_path / "log").read_text(), "the keeper to notice"
            )
            client.restart()
            assert client.get("/kept")[0] == b"1"
            [second] = keeper.children()
        finally:
            client.stop()
            client.close()
    assert not second.is_running() and not keeper.is_running() and not os.listdir(temporary)


def test_the_next_one_removes_the_folder_of_a_killed_keeper_and_no_other(tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))

    def start(stack, name):
        stack.enter_context(
            private_zookeeper(["sh", "-c", f"touch {name}; exec sleep 99"], "127.0.0.1", 4, tmp_path / "log")
        )
        return wait_until(lambda: next(temporary.glob(f"*/{name}"), None), "its server").parent

    with contextlib.ExitStack() as stack:
        abandoned = start(stack, "killed")
        [keeper] = [own for own in psutil.Process().children() if "touch killed" in str(own.cmdline())]
        in_use = start(stack, "living")
        keeper.kill()
        wait_until(lambda: keeper.status() == psutil.STATUS_ZOMBIE, "its death")
        assert abandoned.exists()
        newest = start(stack, "next")
        assert set(temporary.iterdir()) == {in_use, newest}
