import os
from pathlib import Path

import pytest
from hypothesis import settings

from pscluster.common.process.imports import never_collected
from tests.harness import Run
from tests.testbed import zookeeper as testbed_zookeeper

ROOT = Path(__file__).resolve().parent.parent

# Jobs run side by side here, and idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports PyTorch and Numba, which every full garbage collection would walk from then on."""
    with never_collected():
        return (yield)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets, which is not part of the repository."""
    folder = Path(os.environ.get("PSCLUSTER_TEST_DATA", ROOT.parent / "shared")) / "data"
    if not folder.is_dir():
        pytest.skip(f"no real data sets in {folder}; set PSCLUSTER_TEST_DATA")
    return folder.resolve()


@pytest.fixture
def started():
    """A list for `Process` objects. Whatever a failing test leaves of them is killed."""
    processes = []
    yield processes
    for process in processes:
        process.kill()


@pytest.fixture
def launch(tmp_path, started):
    """`launch(job, "--flag", cluster__workers=3)` starts ps-launch, in a new folder unless `out` is given."""

    def start(job, *arguments, out=None, **options):
        started.append(Run(job, out or tmp_path / f"run-{len(started)}", *arguments, cwd=tmp_path, **options))
        return started[-1]

    return start


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    """A ZooKeeper on loopback that all tests share. One that stops it makes its own."""
    if reason := testbed_zookeeper.missing():
        pytest.skip(reason)
    server = testbed_zookeeper.ZooKeeper(tmp_path_factory.mktemp("zookeeper"))
    try:
        yield server.start()
    finally:
        server.stop()
