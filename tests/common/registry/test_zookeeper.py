"""What only ZooKeeper has: ACLs, chroots, its own idea of timeouts, outages and ensembles."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError

from pscluster.common.errors import InputError
from pscluster.common.net.keys import Keys
from pscluster.common.registry import znodes
from pscluster.common.registry.base import Unavailable
from tests.common.registry.sessions import PATIENCE, Job, leader_of, persist, view
from tests.testbed.zookeeper import ZooKeeper, free_port


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def new_job(stack, zookeeper):
    def make(address=zookeeper.address):
        job = Job(address)
        stack.callback(job.close_all)
        return job

    return make


@pytest.fixture
def outsider(stack, zookeeper):
    client = KazooClient(zookeeper.address)
    client.start()
    stack.callback(client.close)
    stack.callback(client.stop)
    return client


def test_the_jobs_znodes_are_closed_to_others_and_gone_at_the_end(new_job, outsider):
    job, neighbour = new_job(), new_job()
    leader, other = job.leader("c"), neighbour.leader("n")
    job.member("m")
    job.until(leader, lambda s: s.members == {"m"})
    root = f"/pscluster/{job.id}"
    for path in (root, f"{root}/view", f"{root}/leader", f"{root}/members", f"{root}/members/m"):
        with pytest.raises(NoAuthError):
            outsider.get(path)
        with pytest.raises(NoAuthError):
            outsider.set(path, b"")
    with pytest.raises(NoAuthError):
        outsider.delete(f"{root}/leader")
    stranger = job.open(keys=Keys("another secret", job.id))
    job.until(stranger, lambda s: "another secret" in (s.problem or ""))

    persist(leader.remove_job)
    assert outsider.exists(root) is None
    persist(lambda: other.publish_view(view(1)))
    assert not other.members


def test_a_timeout_that_was_not_granted_is_told(new_job):
    job = new_job()
    assert job.leader("c", timeout=7).notice is None
    assert "60 s, not the 90 s" in job.standby("s", timeout=90).notice


@pytest.mark.parametrize("chroot", ["/one", "/two/deep"])
def test_a_chroot_is_made_and_shared(new_job, outsider, zookeeper, chroot):
    for job in new_job(zookeeper.address + chroot), new_job(zookeeper.address + chroot):
        leader = job.leader("c")
        job.member("m")
        job.until(leader, lambda s: s.members == {"m"})
        persist(lambda leader=leader: leader.publish_view(view(1)))
        assert outsider.get_children(f"{chroot}/pscluster") == [job.id]
        assert outsider.exists(f"/pscluster/{job.id}") is None
        persist(leader.remove_job)
        assert outsider.get_children(f"{chroot}/pscluster") == []


@pytest.mark.parametrize(
    "address", ["", "a:b", "a:70000", "a:1,,b:1", "http://a:1", "a b:1", "a:1/x/../y", "[::1"]
)
def test_a_malformed_address_is_bad_input(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        Job(address).open()


def test_a_server_that_accepts_and_never_answers_does_not_use_up_the_session(new_job):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(PATIENCE)
        new_job(f"127.0.0.1:{mute.getsockname()[1]}").open(timeout=3600)
        with mute.accept()[0], mute.accept()[0]:
            pass


def test_sessions_and_views_outlast_an_outage(stack, new_job, tmp_path):
    server = ZooKeeper(tmp_path)
    stack.callback(server.stop)
    job = new_job(server.address)
    member = job.member("m")
    assert "does not answer" in member.problem
    server.start()
    leader = job.until(job.leader("c"), lambda s: s.members == {"m"})
    persist(lambda: leader.publish_view(view(1)))

    server.stop()
    job.until(leader, lambda s: s.problem)
    with pytest.raises(Unavailable):
        leader.publish_view(view(2))
    assert (leader_of(leader), leader.members, leader.ended) == ("c", {"m"}, False)

    server.start()
    job.until(leader, lambda s: not s.problem)
    assert persist(leader.read_view) == view(1)
    persist(lambda: leader.publish_view(view(2)))
    job.until(member, lambda s: not s.problem)
    job.close(member)
    job.until(leader, lambda s: not s.members)  # The watches are back.


@pytest.mark.slow
def test_an_ensemble_loses_the_node_that_the_job_talks_to(stack, new_job, tmp_path):
    ports = set()
    while len(ports) < 9:
        ports.add(free_port())
    peers = {f"server.{n}": f"127.0.0.1:{ports.pop()}:{ports.pop()}" for n in (1, 2, 3)}
    servers = [
        ZooKeeper(tmp_path / str(n), port=ports.pop(), initLimit=200, syncLimit=100, **peers)
        for n in (1, 2, 3)
    ]
    for number, server in enumerate(servers, 1):
        (server.folder / "myid").write_text(str(number))
        stack.callback(server.stop)
    with ThreadPoolExecutor() as pool:
        list(pool.map(ZooKeeper.start, servers))
    job = new_job(",".join(server.address for server in servers))
    leader, standby = job.leader("first"), job.standby("second")
    job.member("m")
    persist(lambda: leader.publish_view(view(1)))

    def port_in_use():
        return leader._client._connection._socket.getpeername()[1]

    victim = next(server for server in servers if server.port == port_in_use())
    victim.stop()
    persist(lambda: leader.publish_view(view(2)))
    assert port_in_use() != victim.port
    job.member("late")
    job.until(leader, lambda s: s.members == {"m", "late"} and leader_of(s) == "first")
    job.close(leader)
    job.until(standby, lambda s: leader_of(s) == "second")
    assert persist(standby.read_view) == view(2)


def test_a_barred_coordinator_never_leads_and_a_leader_cannot_be_barred(new_job):
    job = new_job()
    first, barred = job.leader("first.1"), job.standby("barred.1")
    client, root = znodes.make_client(job.address, job.keys, PATIENCE), f"/pscluster/{job.id}"
    with znodes.connected(client):
        assert znodes.bar(client, root, "barred") and not znodes.bar(client, root, "first")
    job.close(first)
    assert leader_of(job.until(barred, lambda s: s.ended)) != "barred.1"
    job.close(barred)
    job.leader("first.2")
