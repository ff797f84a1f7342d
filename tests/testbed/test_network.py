"""The testbed does what the other tests rely on."""

import shlex
import socket
import subprocess

import psutil

from tests.testbed.network import Network


def reaches(source, target):
    def connect():
        with socket.socket() as probe:
            probe.settimeout(0.3)
            return probe.connect_ex((target.address, 22)) == 0

    return source.call(connect)


def test_hosts_are_apart_and_can_be_cut_off_and_killed(tmp_path):
    with Network(tmp_path, hosts=2) as network:
        one, two = network.hosts
        (one.folder / "mine").touch()
        look = f"hostname; ls {shlex.quote(str(network.private))}; echo $HOME"
        seen = network.switch.shell(f"{network.ssh} host1 {shlex.quote(look)}").split()
        assert seen == ["host1", "home", "mine", "tmp", f"{network.private}/home"]
        assert "mine" not in two.shell(look)
        assert min(one.traffic()) > 1000

        network.shape("100mbit")
        assert "100Mbit" in one.shell("tc qdisc show dev eth0")
        network.shape(None)
        network.cut(one, two)
        assert not reaches(one, two) and reaches(network.switch, two)
        network.isolate(two)
        assert not reaches(network.switch, two) and reaches(network.switch, one)
        network.heal()
        assert reaches(one, two)

        with subprocess.Popen(
            [*one.prefix, "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE
        ) as idle:
            idle.stdout.readline()
            assert idle.pid in one.kill()
        pids = [one.pid, one.sshd.pid, network.switch.pid]
    assert not any(map(psutil.pid_exists, pids))
