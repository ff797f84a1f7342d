import pytest

from tests.deploy.node.nodes import Nodes


@pytest.fixture
def nodes(tmp_path, zookeeper, started, monkeypatch):
    for variable in ("PSCLUSTER_SECRET", "PSCLUSTER_ZOOKEEPER"):
        monkeypatch.delenv(variable, raising=False)
    return Nodes(tmp_path, zookeeper.address, started)
