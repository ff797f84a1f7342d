"""Hosts that cannot make all of a job's connections directly, and take part through ssh's tunnels."""

import json

import pytest

from pscluster.deploy.hosts.wiring import HERE, wire
from tests.deploy.gate.test_joining import peers
from tests.harness import ENDLESS, assert_close, small_job, wait_until
from tests.oracle import oracle


@pytest.mark.parametrize(
    ("reaches", "options", "serving", "tunnelled"),
    [
        pytest.param(("ab", "Hab", "Hab"), {}, "ab", "", id="one network"),
        pytest.param(("", "ab", "ab"), {}, "ab", "ab", id="a cluster behind a gateway"),
        pytest.param(("", "ab", "ab"), {"members_here": True}, "", "ab", id="and a worker here"),
        pytest.param(("ab", "ab", "ab"), {"joiners": True}, "", "ab", id="and joiners"),
        pytest.param(("", "a", "b"), {}, "", "ab", id="two containers"),
        pytest.param(("a", "Ha", "Hab"), {}, "a", "", id="b can only dial out"),
        pytest.param(("a", "Ha", "b"), {}, "a", "b", id="b has only ssh"),
        pytest.param(("ab", "Hab", "Hb"), {}, "ab", "b", id="b does not reach a"),
        pytest.param(("ab", "Ha", "Hb"), {}, "", "", id="neither reaches the other"),
        pytest.param(("ab", "Hab", "Hab"), {"without_registry": "b"}, "ab", "b", id="b lacks ZooKeeper"),
    ],
)
def test_servers_go_where_all_reach_them(reaches, options, serving, tunnelled):
    """`reaches` has what this machine (H), a and b can connect to."""
    found = [{HERE if name == "H" else name for name in names} for names in reaches]
    assert wire(dict(zip((HERE, "a", "b"), found, strict=True)), "ab", **options) == (
        set(serving),
        set(tunnelled),
    )


def server_hosts(status):
    return sorted(server["host"] for server in status["servers"])


@pytest.mark.slow
def test_rented_containers_take_part_without_a_setting(network, launch_on, tmp_path):
    router, *containers = network.hosts
    for port, container in enumerate(containers, 2201):
        network.behind_nat(container, router, [(port, 22)])
        container.admit_only(22)
    network.switch.admit_only()
    job = small_job(tmp_path / "job", train={"steps": ENDLESS})
    run = launch_on(["host1 port=2201", "host1 port=2202 workers=2"], job)
    status = run.until_steps()
    assert server_hosts(status) == ["localhost"] and len(status["workers"]) == 3
    assert "host1-2201 cannot connect to this machine, so it gets a tunnel" in run.output
    assert [len(peers(container)) for container in containers] == [1, 1]

    assert containers[0].kill()
    wait_until(lambda: len(run.events("host")) == 2, lambda: f"the host to come back:\n{run.output}")
    run.until(
        lambda s: sum(w["share"] > 0 and w["state"] != "lost" for w in s["workers"]) == 3, "it trains again"
    )
    run.until_steps()
    step, weights = run.interrupt()
    assert_close(weights, oracle(job, step))
    network.assert_clean()


@pytest.mark.slow
def test_hosts_behind_a_gateway_keep_their_servers_and_talk_directly(network, launch_on, tmp_path):
    _, *inner = network.hosts
    with (network.folder / "ssh_config").open("a") as config:
        config.write("Host * !host1\nProxyJump host1\n")
    for host in inner:
        network.cut(host, network.switch)
    job = small_job(tmp_path / "job", cluster={"ports": "7000-7009"})
    run = launch_on(inner, job).wait()
    assert_close(run.weights, oracle(job))
    assert server_hosts(json.loads((run.out / "status.json").read_text())) == ["host2", "host3"]
    assert sum(network.switch.traffic()) < min(sum(host.traffic()) for host in inner) / 10
    network.assert_clean()


@pytest.mark.slow
def test_two_lines_for_one_machine_get_different_ports_for_their_tunnels(network, launch_on, tmp_path):
    network.switch.admit_only()
    job = small_job(tmp_path / "job", train={"steps": 5}, cluster={"ports": "7000-7009"})
    run = launch_on(["host1", network.hosts[0].address], job).wait()
    assert run.output.count("so it gets a tunnel") == 2 and not run.events("host")
    assert len(json.loads((run.out / "status.json").read_text())["workers"]) == 2


@pytest.mark.slow
def test_auto_measures_the_link_through_a_tunnel_before_any_view(network, launch_on, tmp_path):
    network.switch.admit_only()
    job = small_job(tmp_path / "job", train={"steps": 5}, sync={"mode": "auto"})
    run = launch_on(["localhost", "host1 servers=0"], job).wait()
    assert "host1 cannot connect to this machine" in run.output
    assert "bit/s with a round trip of" in run.result["choices"][0]["reason"]


@pytest.mark.slow
def test_a_link_that_cannot_be_made_is_named_before_training(network, launch_on):
    one, two, _ = network.hosts
    one.admit_only(22)
    run = launch_on(["host1 servers=1", "host2"], "digits").wait(2)
    assert f"this machine, host2 cannot connect to it at {one.address}; open a range of ports" in run.output

    network.switch.admit_only()
    two.stop_sshd()
    network.start_sshd(two, more=["AllowTcpForwarding=no"])
    run = launch_on(["host1", "host2"], "digits").wait(2)
    assert "1 of 2 hosts cannot be used" in run.output and "forwarding failed" in run.output
    assert "it cannot connect to this machine" in run.output and "AllowTcpForwarding yes" in run.output
    assert not run.out.exists()
    network.assert_clean()
