import shutil

import pytest

from tests.testbed import zookeeper
from tests.testbed.network import Network


@pytest.fixture
def network(tmp_path):
    """Three hosts with sshd. What a test writes to `network.private` is on the launcher's machine only."""
    if reason := zookeeper.missing():
        pytest.skip(reason)
    with Network(tmp_path / "net") as built:
        yield built


@pytest.fixture
def launch_on(network, tmp_path, started):
    """`launch_on(["host1", "host2:2"], job, ...)` starts ps-launch on the switch with these hosts."""

    def start(lines, job, *arguments, out=None, **options):
        out, hosts = out or network.private / f"run-{len(started)}", network.hosts_file(*lines)
        started.append(network.launch(job, out, "--hosts", hosts, *arguments, cwd=tmp_path, **options))
        return started[-1]

    return start


def copy_data(job, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for path in job.parent.glob("*.npy"):
        shutil.copy(path, folder)
