"""A short soak at each update site. `python -m tests.faults.soak` is the long form."""

import pytest

from tests.faults.soak.job import soak
from tests.testbed import zookeeper


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("layout", "update"), [("mixed", "servers"), ("given ZooKeeper", "workers")])
def test_random_faults_leave_one_process_s_weights_and_nothing_else(tmp_path, layout, update):
    if reason := zookeeper.missing():
        pytest.skip(reason)
    fired, _ = soak(tmp_path, layout, update, seed=4, faults=25)
    assert fired.total() == 25 and len(fired) > 10
