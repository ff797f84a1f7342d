"""The ZooKeeper that a launcher starts for one job."""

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
