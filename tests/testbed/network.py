"""Several hosts on one machine: Linux namespaces on a bridge, each with a real sshd if asked.

    with Network(folder, hosts=3) as network:
        run = network.launch(job, out, "--hosts", network.hosts_file(), cwd=folder)
        network.cut(network.hosts[0], network.switch)

The namespaces have no names and no route out, so any number of networks can exist at once. Each is held
by a process that kills whatever is in it when its input closes, so even a killed test leaves nothing.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import itertools
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil

from pscluster.deploy.status.client import fetch_status
from tests.harness import Process, Run, command, wait_until
from tests.testbed.zookeeper import ZooKeeper

SUBNET = "10.77.0"
_CLONE_NEWNET = 0x40000000
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_HOLD = """echo held; read -r _
for p in /proc/[0-9]*; do
    [ $p != /proc/$$ ] && [ $p/ns/net -ef /proc/$$/ns/net ] && kill -9 ${p#/proc/}
done"""
# Both ends drop what arrives. A drop on the way out would give the sender an error, which a cut does not.
_FIREWALL = """table inet testbed {
    set cut { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip saddr @cut drop; }
}"""


def _tool(name):
    return shutil.which(name, path=_PATH)


@functools.cache
def missing():
    """Why a network cannot be built here, or None."""
    if os.geteuid():
        return "needs root, for network namespaces"
    tools = ("ip", "tc", "nft", "unshare", "nsenter", "sshd", "ssh", "ssh-keygen")
    if absent := [name for name in tools if not _tool(name)]:
        return f"needs {', '.join(absent)} (iproute2, nftables, util-linux, openssh-server, openssh-client)"
    trial = subprocess.run(
        ["unshare", "-nmu", _tool("ip"), "link", "add", "br0", "type", "bridge"],
        capture_output=True,
        text=True,
    )
    return f"cannot make network namespaces: {trial.stderr.strip()}" if trial.returncode else None


class Machine:
    """Its own network, mounts and host name. The process table and most files are shared.

    `prefix` runs a command on it, with the same process id, and in the same folder if that is there.
    `folder` is where the test finds what this machine sees at `Network.private`.
    """

    def __init__(self, name, address, folder):
        self.name, self.address, self.folder = name, address, folder
        self.sshd = None
        self._holder = subprocess.Popen(
            ["unshare", "-nmu", "--propagation", "private", "sh", "-c", _HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with self._holder.stdout as output:
            assert output.readline() == b"held\n", f"cannot make the namespaces of {name}"
        self.pid = self._holder.pid
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        stay = shlex.quote('cd "$0" 2>/dev/null; exec "$@"')
        self.prefix = ["sh", "-c", f'exec nsenter -t {self.pid} -n -m -u sh -c {stay} "$PWD" "$@"', "sh"]

    def __repr__(self):
        return self.name

    def shell(self, script, text=None):
        """Runs `script` here, with `text` as its input, and returns its output. It must succeed."""
        done = subprocess.run(
            [*self.prefix, "sh", "-ec", script],
            input=text or "",
            capture_output=True,
            text=True,
            env={**os.environ, "PATH": _PATH},
            timeout=60,
        )
        assert not done.returncode, f"on {self.name}: {script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def call(self, function, *arguments):
        """Calls `function` in a thread of this process whose sockets are in this machine's network."""

        def inside():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise RuntimeError(f"cannot enter {self.name}: {os.strerror(ctypes.get_errno())}")
            return function(*arguments)

        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def fetch(self, url, seconds=5):
        """The body of `url`, as seen from this machine."""

        def get():
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                url, None, seconds
            ) as reply:
                return reply.read()

        return self.call(get)

    def hide(self, folder):
        """Makes `folder` empty on this machine."""
        self.shell(f"mount -t tmpfs none {shlex.quote(str(folder))}")

    def admit_only(self, *ports):
        """Drops every connection from another machine, but to these TCP ports or ranges."""
        allowed = f"tcp dport {{ {', '.join(map(str, ports))} }} accept;" if ports else ""
        rules = f"iif lo accept; ct state established accept; {allowed}"
        chain = f"chain input {{ type filter hook input priority 1; policy drop; {rules} }}"
        self.shell("nft -f -", f"table inet wall {{\n{chain}\n}}")

    def traffic(self):
        """The bytes that its card has received and sent."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        counters = next(line for line in lines if line.strip().startswith("eth0:")).partition(":")[2].split()
        return int(counters[0]), int(counters[8])

    def processes(self):
        """Every living process here, but for the testbed's own holder and listening sshd."""
        found = []
        for pid in set(psutil.pids()) - {self.pid, self.sshd and self.sshd.pid}:
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{pid}/ns/net") == self._namespace:
                    found.append(psutil.Process(pid))
        return found

    def signal(self, number):
        """Signals each of `processes`, and returns their ids."""
        processes = self.processes()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return [process.pid for process in processes]

    def kill(self):
        """Kills all of `processes` as if at one instant, and returns their ids. sshd goes on listening."""
        self.signal(signal.SIGSTOP)
        return self.signal(signal.SIGKILL)

    def stop_sshd(self):
        if self.sshd:
            self.sshd.kill()
            self.sshd.wait()
            self.sshd = None

    def close(self):
        self.stop_sshd()
        wait_until(lambda: not self.kill(), f"the processes of {self.name} to die", 30)
        self._holder.stdin.close()
        self._holder.kill()
        self._holder.wait()


class NetworkRun(Run):
    """`ps-launch` on the switch, whose status the test reads there."""

    def __init__(self, network, *arguments, **options):
        self._switch = network.switch
        super().__init__(*arguments, prefix=network.switch.prefix, **options)

    def status(self):
        with contextlib.suppress(OSError):
            return self._switch.call(fetch_status, self.url, 1)


class Network:
    """`switch` is the machine for the launcher and ZooKeeper. `hosts` is a list of names, or a number of
    hosts named host1, host2, ...

    Each machine sees a different folder at the path `private`. Over ssh, HOME and TMPDIR are its `home` and
    `tmp`. As on Debian, a machine's own name resolves to 127.0.1.1 there.
    `ssh` is the command that reaches the hosts from the switch, as one string.
    """

    def __init__(self, folder, hosts=3, sshd=True):
        if reason := missing():
            import pytest

            pytest.skip(reason)
        self.folder = Path(folder).absolute()
        self.private = self.folder / "private"
        self.ssh = shlex.join(["ssh", "-F", str(self.folder / "ssh_config")])
        self.machines, self._zookeepers, self._files = [], [], itertools.count()
        self._lines = []
        try:
            self._build(hosts)
            if sshd:
                self.start_sshd(*self.hosts)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def switch(self):
        return self.machines[0]

    @property
    def hosts(self):
        return self.machines[1:]

    def _build(self, hosts):
        self.machines.append(Machine("switch", f"{SUBNET}.254", self.private))
        names = [f"host{n + 1}" for n in range(hosts)] if isinstance(hosts, int) else hosts
        for number, name in enumerate(names, 1):
            self.machines.append(Machine(name, f"{SUBNET}.{number}", self.folder / name))
        self.switch.shell(
            "ip link add eth0 type bridge; ip link set eth0 address 02:00:00:00:00:fe\n"
            + "".join(
                f"ip link add {host.name} type veth peer name eth0 netns {host.pid}\n"
                f"ip link set {host.name} master eth0 up\n"
                for host in self.hosts
            )
        )
        for machine in self.machines:
            for name in ("home", "tmp"):
                (machine.folder / name).mkdir(parents=True)
            names = self.folder / f"{machine.name}.etc-hosts"
            lines = [f"{'127.0.1.1' if m is machine else m.address} {m.name}\n" for m in self.machines]
            names.write_text("".join(["127.0.0.1 localhost\n", *lines]))
            machine.shell(
                f"hostname {machine.name}; ip link set lo up; ip link set eth0 up\n"
                f"ip address add {machine.address}/24 dev eth0\n"
                f"mount --bind {shlex.join([str(machine.folder), str(self.private)])}\n"
                f"mount --bind {shlex.quote(str(names))} /etc/hosts\n"
                "mount -t tmpfs none /dev/shm; mount -t tmpfs -o mode=755 none /run; mkdir /run/sshd\n"
                "nft -f -",
                _FIREWALL,
            )

    def start_sshd(self, *hosts, max_startups="100", more=()):
        key = self.folder / "key"
        if not key.exists():
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
            (self.folder / "known_hosts").write_text(f"* {key.with_suffix('.pub').read_text()}")
            (self.folder / "ssh_config").write_text(
                f'IdentityFile "{key}"\nIdentitiesOnly yes\nIdentityAgent none\n'
                "KexAlgorithms curve25519-sha256\n"
                f'UserKnownHostsFile "{self.folder}/known_hosts"\nUpdateHostKeys no\n'
            )
        settings = [
            f'AuthorizedKeysFile="{key}.pub"',
            f'SetEnv="HOME={self.private}/home" "TMPDIR={self.private}/tmp"',
            *("StrictModes=no", "UsePAM=no", "PidFile=none", "PasswordAuthentication=no"),
            *(f"MaxStartups={max_startups}", "LogLevel=VERBOSE", *more),
        ]
        sshd = [_tool("sshd"), "-D", "-e", "-f", "/dev/null", "-h", key, *(f"-o{s}" for s in settings)]
        for host in hosts:
            with (self.folder / f"{host.name}.sshd.log").open("ab") as log:
                host.sshd = subprocess.Popen(
                    [*host.prefix, *sshd], stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
        for host in hosts:
            log = self.folder / f"{host.name}.sshd.log"
            wait_until(functools.partial(host.call, _listens, 22), log.read_text, 30)

    def zookeeper(self, **settings):
        """Starts a ZooKeeper on the switch. It ends with the network."""
        number = len(self._zookeepers)
        folder, switch = self.folder / f"zookeeper-{number}", self.switch
        self._zookeepers.append(ZooKeeper(folder, switch.address, 2181 + number, switch.prefix, **settings))
        return self._zookeepers[-1].start()

    def hosts_file(self, *lines):
        """Writes these lines, by default each host's name, and returns the file's path."""
        path = self.folder / f"hosts-{next(self._files)}.txt"
        path.write_text("".join(f"{line}\n" for line in lines or self.hosts))
        return path

    def launch(self, job, out, *arguments, **options):
        """A `harness.Run` on the switch. With `--hosts`, it gets this network's `--ssh` unless it has one."""
        ssh = ("--ssh", self.ssh) if "--hosts" in arguments and "--ssh" not in arguments else ()
        return NetworkRun(self, job, out, *arguments, *ssh, **options)

    def attach(self, run, cwd, option="--attach", env=None):
        """Runs `ps-launch --attach` on the switch for the folder of an earlier run, or another option."""
        new = NetworkRun.__new__(NetworkRun)
        new.out, new._switch = run.out, self.switch
        Process.__init__(new, [*self.switch.prefix, *command("launch"), option, run.out], cwd, env)
        return new

    def behind_nat(self, host, router, forwarded=()):
        """Moves `host` to a private network, from which it can only dial out, under `router`'s address.

        The router passes only the `forwarded` ports in, given as pairs of its own port and the host's.
        """
        net = f"192.168.{self.machines.index(host)}"
        host.shell("ip link delete eth0")
        router.shell(
            f"ip link add {host.name} type veth peer name eth0 netns {host.pid}\n"
            f"ip address add {net}.1/24 dev {host.name}; ip link set {host.name} up\n"
            "echo 1 > /proc/sys/net/ipv4/ip_forward; nft -f -",
            f"table ip nat_{host.name} {{\n"
            f"chain out {{ type nat hook postrouting priority 100; ip saddr {net}.0/24 masquerade; }}\n"
            "chain in { type nat hook prerouting priority -100;\n"
            + "".join(f"ip daddr {router.address} tcp dport {a} dnat to {net}.2:{b}\n" for a, b in forwarded)
            + "}\n}",
        )
        host.address = f"{net}.2"
        host.shell(
            f"ip address add {net}.2/24 dev eth0; ip link set eth0 up; ip route add default via {net}.1"
        )

    def cut(self, a, b):
        """From now on, packets between two machines vanish."""
        a.shell(f"nft add element inet testbed cut {{ {b.address} }}")
        b.shell(f"nft add element inet testbed cut {{ {a.address} }}")

    def isolate(self, host):
        others = [machine for machine in self.machines if machine is not host]
        host.shell(f"nft add element inet testbed cut {{ {', '.join(m.address for m in others)} }}")
        for machine in others:
            machine.shell(f"nft add element inet testbed cut {{ {host.address} }}")

    def heal(self):
        for machine in self.machines:
            machine.shell("nft flush set inet testbed cut")

    def shape(self, rate, hosts=None):
        """Limits each host's card in both directions to `rate`, such as "1gbit". None lifts the limit.

        Hosts also get Linux's usual congestion control, whatever this machine has.
        """
        queue = f"tbf rate {rate} burst 512kb latency 20ms" if rate else "pfifo limit 10000"
        for host in hosts or self.hosts:
            host.shell(f"tc qdisc replace dev eth0 root {queue}")
            host.shell(f"ip route replace {SUBNET}.0/24 dev eth0 congctl cubic")
            self.switch.shell(f"tc qdisc replace dev {host.name} root {queue}")

    def delay(self, round_trip, router=()):
        """Makes a round trip between two hosts take so many seconds. The line ends with the switch.

        With a `router`, each host's line carries so many bits a second, and queues so many seconds of them.
        `shape` cannot build such a queue, since the kernel holds back a sender whose own card is busy.
        """
        for number, host in enumerate(self.hosts):
            near, far, line = f"near{number}", f"far{number}", Path(__file__).with_name("delay.py")
            argv = [*self.switch.prefix, sys.executable, line, near, far, str(round_trip / 4)]
            argv += map(str, router)
            self._lines.append(subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
            with self._lines[-1].stdout as output:
                assert output.readline() == b"open\n", "cannot open /dev/net/tun"
            self.switch.shell(
                f"ip link add side{number} type bridge; ip link set side{number} up\n"
                f"ip link set {near} txqueuelen 10000 master eth0 up\n"
                f"ip link set {far} txqueuelen 10000 master side{number} up\n"
                f"ip link set {host.name} master side{number}"
            )

    def leftovers(self):
        """The hosts' temporary files, and every process but those that `zookeeper` started."""
        own = {server.process.pid for server in self._zookeepers if server.process}
        found = [f"{m.name}: {p}" for m in self.machines for p in m.processes() if p.pid not in own]
        return found + [str(path) for host in self.hosts for path in (host.folder / "tmp").iterdir()]

    def assert_clean(self, seconds=10):
        wait_until(lambda: not self.leftovers(), lambda: f"these to go: {self.leftovers()}", seconds)

    def close(self):
        for server in self._zookeepers:
            server.stop()
        while self.machines:
            self.machines.pop().close()
        for line in self._lines:
            line.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
