"""Workers that sum on the GPU within each host, and send only that sum. Host memory stands in for GPUs."""

import re

import pytest

from tests.worker.torch.conftest import write_script_job
from tests.worker.torch.test_pools import SCRIPT


@pytest.mark.slow
def test_two_hosts_pools_through_a_death_in_mid_sum(launch_on, tmp_path):
    words = ["dies_in_sum=worker-1@4", "poisoned=worker-3@2", "overlap=on"]
    job = write_script_job(tmp_path, SCRIPT, words, cluster={"sum_on_gpus": True})
    run = launch_on(["host1:2", "host2:2"], job).wait(seconds=200)
    bits = re.findall(r"as one process, with the bits (\S+)", run.output)
    assert len(bits) == 4 and len(set(bits)) == 1
    assert {len(event["sum_on_gpu"]) for event in run.events("view")} == {4, 2}
    assert [event["member"] for event in run.events("left")] == ["worker-1"]
    assert [event["workers"] for event in run.events("skipped")] == [["worker-3"]]
