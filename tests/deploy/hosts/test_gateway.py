"""Many hosts behind one real sshd, which drops logins when too many are under way."""

import contextlib
import socket
import sys

import numpy as np
import pytest

from tests.harness import Process, command, wait_until
from tests.worker.tools.conftest import trained_job

ERRANDS = """
import sys
from pscluster.deploy.hosts import routes
from pscluster.deploy.hosts.errands import Errand, run_errands
from pscluster.deploy.placement.multi_host import HostEntry
route = routes.route_to(HostEntry(sys.argv[1], ""), sys.argv[2], {}, 60)
errands = [Errand("", route, "echo ran on $(hostname)", b"", 120) for _ in range(int(sys.argv[3]))]
run_errands(errands, "", lambda text: None)
print(*(line for errand in errands for line in errand.lines if line), sep="\\n")
"""


@pytest.fixture
def gateway(network):
    """`gateway(limit)` makes host1 the way to the other hosts, and returns a reader of its sshd's log."""

    def start(max_startups):
        network.hosts[0].stop_sshd()
        network.start_sshd(network.hosts[0], max_startups=max_startups)
        with (network.folder / "ssh_config").open("a") as config:
            config.write("Host * !host1\nProxyJump host1\n")
        return (network.folder / "host1.sshd.log").read_text

    return start


@pytest.fixture
def on_switch(network, tmp_path, started):
    def start(*words):
        started.append(Process([*network.switch.prefix, *words], tmp_path))
        return started[-1]

    return start


@contextlib.contextmanager
def busy(network):
    """Holds a login open at the gateway, as another user might."""

    def admitted():
        other = network.switch.call(socket.create_connection, (network.hosts[0].address, 22), 30)
        with contextlib.suppress(ConnectionResetError):
            if other.recv(4) == b"SSH-":
                return other
        other.close()

    with wait_until(admitted, "the gateway to take a connection"):
        yield


def test_thirty_hosts_pass_a_gateway_with_the_default_limit(network, gateway, on_switch):
    gateway("10:30:100")
    output = on_switch(sys.executable, "-c", ERRANDS, "host2", network.ssh, 30).wait().output
    assert output.splitlines() == ["ran on host2"] * 30


@pytest.mark.parametrize("host", [pytest.param("host1", marks=pytest.mark.slow), "host2"])
def test_a_login_that_is_dropped_for_another_users_sake_is_tried_again(network, gateway, on_switch, host):
    log = gateway("1")
    with busy(network):
        before = log().count("drop connection")
        errand = on_switch(sys.executable, "-c", ERRANDS, host, network.ssh, 1)
        wait_until(lambda: log().count("drop connection") > before, log)
    assert errand.wait().output == f"ran on {host}\n"


@pytest.mark.parametrize(("host", "why"), [("nobody@host2", "Permission denied"), ("host3", "refused")])
def test_a_lasting_refusal_is_not_tried_again(network, gateway, on_switch, host, why):
    log = gateway("10")
    network.hosts[2].stop_sshd()
    assert why in on_switch(sys.executable, "-c", ERRANDS, host, network.ssh, 1).wait().output
    assert log().count("Accepted publickey") == 1


@pytest.mark.slow
def test_a_job_starts_through_a_gateway_that_takes_one_login_at_a_time(network, gateway, launch_on):
    log = gateway("1")
    run = launch_on(["host1", "host2", "host3"], "digits", train__steps=20).wait()
    assert "drop connection" in log() and not run.events("host")
    network.assert_clean()


@pytest.mark.slow
def test_ps_model_gets_all_its_workers_onto_a_host_that_drops_logins(network, gateway, on_switch):
    log, trained = gateway("1"), trained_job(network.private / "job", 12_000)
    output = trained.job.with_name("out.npy")
    files = ["--weights", trained.weights, "--input", trained.job.with_name("x.npy"), "--output", output]
    hosts = ["--hosts", network.hosts_file("host1:3"), "--ssh", network.ssh]
    assert "lost" not in on_switch(*command("model"), "predict", trained.job, *files, *hosts).wait().output
    assert "drop connection" in log()
    np.testing.assert_allclose(np.load(output), trained.logits, atol=1e-4)
