"""`cluster.ports`: a job behind firewalls that let only that range through, and ranges that cannot work."""

import socket

import pytest

from pscluster.common.errors import InputError
from pscluster.common.net.ports import take_port
from pscluster.common.spec.cluster import ClusterSpec
from tests.harness import ENDLESS, assert_close, small_job
from tests.oracle import oracle


def ports_of(machine):
    return {int(line.split()[3].rpartition(":")[2]) for line in machine.shell("ss -Hltn").splitlines()} - {22}


@pytest.mark.slow
def test_a_job_listens_only_in_its_range(network, launch_on, tmp_path):
    for machine in network.machines:
        machine.admit_only("22", "7000-7003")
    job = small_job(tmp_path / "job", train={"steps": ENDLESS}, cluster={"ports": "7000-7003"})
    with network.hosts[1].call(socket.create_server, ("", 7000)):
        assert "needs 4 ports on host2, and only 3" in launch_on(["host1", "host2:3"], job).wait(2).output
        run = launch_on(["host1", "host2"], job)
        run.until_steps()
        for machine in network.machines[:3]:
            assert set() < ports_of(machine) <= {7000, 7001, 7002, 7003}
        step, weights = run.interrupt()
    assert_close(weights, oracle(job, step))


@pytest.mark.parametrize("text", ["7000-7019", " 7000 - 7019", "7000:7019", "7000\u20137019"])
def test_a_range_may_be_typed_in_several_ways(text):
    assert ClusterSpec(ports=text).port_range == (7000, 7019)


@pytest.mark.parametrize("text", ["7000", "7019-7000", "0-10", "1-70000", "[7000, 7019]", "many"])
def test_what_is_no_range_is_refused(check, text):
    assert "such as 7000-7019" in check("digits", cluster__ports=text).output


def test_a_range_that_is_too_small_is_refused_with_one_that_fits(check, tmp_path):
    output = check(small_job(tmp_path / "job"), cluster__ports="7000-7003").output
    assert "cluster.ports" in output and "needs 8 ports" in output and "7000-7007" in output


def test_a_member_names_the_range_when_all_of_it_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(InputError, match=rf"cluster.ports \({port}-{port}\).*widen"):
            take_port(lambda free: socket.create_server(("127.0.0.1", free)), "127.0.0.1", (port, port))
