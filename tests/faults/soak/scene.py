"""One job of the soak on its machines: how it is laid out, started, found to be whole, and ended."""

import contextlib
import json
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch.record import read_record
from pscluster.deploy.launch.succession import DEPUTY
from pscluster.deploy.membership.voting import is_serving
from tests.deploy.node.nodes import Node
from tests.faults.audit import audited_job, check_checkpoint, steps_seen_by_workers
from tests.harness import wait_until
from tests.testbed.network import Network
from tests.testbed.zookeeper import ZooKeeper

PATIENCE = 180
GATE_PORT = 7000
SAMPLES, STEP_SECONDS = 4800, 0.3
PRELOAD = Path(__file__).parents[2] / "worker" / "torch" / "preload"
AT_WORK = ("loading", "computing", "between steps", "waiting", "serving")
ONLY_SSH = """table inet out { chain out { type filter hook output priority 0;
    oif eth0 tcp flags & (syn | ack) == syn drop; }; }"""


@dataclass(frozen=True)
class Layout:
    lines: tuple[str, ...]
    """The hosts file. Without one, all members but the guest run on the launcher's machine."""
    workers: int
    servers: int
    tunnelled: str = ""
    guest: bool = False
    """Whether a further worker joins from behind NAT."""
    own_zookeeper: bool = True
    spared: str = ""
    """A host that no fault strikes, so that its processes live long enough to show a leak."""


LAYOUTS = {
    "mixed": Layout(("host1 workers=2", "host2", "host3", "host4 servers=0"), 5, 3, "host4", guest=True),
    "direct": Layout(("host1", "host2 servers=2", "host3"), 3, 4),
    "training launcher": Layout(("localhost", "host2", "host3", "host4 servers=0"), 4, 3, "host4"),
    "given ZooKeeper": Layout(
        ("host1", "host2", "host3", "host4 servers=0"), 4, 3, "host4", True, False, spared="host1"
    ),
    "one machine": Layout((), 3, 3, guest=True),
}


def matching(machines, *words):
    """Returns the living processes on these machines whose name and command have all of these words."""
    found = []
    for process in (process for machine in machines for process in machine.processes()):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and {process.name(), *process.cmdline()} >= {*words}:
                found.append(process)
    return found


class Scene:
    """Owns the network, the launcher of the moment (`run`), and the guest's `ps-node`."""

    def __init__(self, folder, layout, update):
        self.folder, self.layout, self.update = folder, layout, update
        self.network = network = Network(folder / "net", hosts=7)
        *self.hosts, self.router, self.outside, self.service = network.hosts
        self.hosts = [host for host in self.hosts if any(host.name in line for line in layout.lines)]
        self.outlives = bool(layout.lines)
        self.run = self.guest = self.zookeeper = self.status = None
        self.left = set()
        """The members that were told to leave, which are not started again."""
        self._started = []

    def close(self):
        for process in self._started:
            process.kill()
        if self.zookeeper:
            self.zookeeper.stop()
        self.network.close()

    def start(self):
        network, layout, arguments = self.network, self.layout, []
        cluster = {"update": self.update} if self.update == "workers" else {}
        self._env = {"TMPDIR": str(network.private / "tmp")}
        if self.update == "workers" and layout.lines:
            cluster["env"] = ["PYTHONPATH"]
        if layout.lines:
            arguments += ["--hosts", network.hosts_file(*layout.lines)]
        else:
            cluster |= {"workers": layout.workers, "servers": layout.servers, "replicas": 2}
        if layout.tunnelled:
            self.machine(layout.tunnelled).admit_only(22)
            self.machine(layout.tunnelled).shell("nft -f -", ONLY_SSH)
        if layout.guest:
            cluster["listen"] = f"{network.switch.address}:{GATE_PORT}"
            network.behind_nat(self.outside, self.router)
            self.outside.admit_only()
            self.outside.shell("nft -f -", ONLY_SSH.replace("eth0", f"eth0 tcp dport != {GATE_PORT}"))
        if not layout.own_zookeeper:
            self.zookeeper = ZooKeeper(self.folder / "zk", self.service.address, 2181, self.service.prefix)
            arguments += ["--zookeeper", self.zookeeper.start().address]
        pace = STEP_SECONDS * layout.workers / 24
        job = audited_job(self.folder, sample_seconds=pace, samples=SAMPLES, every=15, **cluster)
        env = self._env | ({"PYTHONPATH": str(PRELOAD)} if self.update == "workers" else {})
        self.run = network.launch(job, network.private / "run", *arguments, cwd=self.folder, env=env)
        self._started.append(self.run)
        if layout.guest:
            wait_until((self.run.out / "ticket.json").exists, lambda: self.run.output, PATIENCE)
            shutil.copy(self.run.out / "ticket.json", self.outside.folder / "home")
            self.start_guest()
        self.until_whole()

    def start_guest(self):
        ticket = self.network.private / "home" / "ticket.json"
        words = ["worker", "--run", ticket, "--name", "guest", "--threads", 1]
        self.guest = Node(words, self.folder, self._env, prefix=self.outside.prefix)
        self._started.append(self.guest)

    def attach(self):
        self.run = self.network.attach(self.run, self.folder, env=self._env)
        self._started.append(self.run)

    def machine(self, name):
        return next((host for host in self.network.hosts if host.name == name), self.network.switch)

    def members(self, role):
        """Returns the rows of the last whole status that a fault may strike."""
        return [m for m in self.status[role] if m["state"] in AT_WORK and m["host"] != self.layout.spared]

    def events(self, kind):
        return self.run.events(kind)

    @property
    def copy(self):
        """Where the deputy's copy of the run lies."""
        event = self.events("standby")[-1]
        return self.machine(event["host"]).folder / Path(event["place"]).relative_to(self.network.private)

    def deputy(self):
        """Returns its process, or None while there is none."""
        with contextlib.suppress(FileNotFoundError, IndexError, psutil.Error):
            process = psutil.Process(int((self.copy / "logs" / "launcher.pid").read_text().split()[0]))
            return process if DEPUTY in process.cmdline() else None

    @property
    def voters(self):
        """The servers that vote in the job's own ZooKeeper."""
        ensemble = read_record(RunFolder(self.run.out)).plan.ensemble
        return ensemble.voters if ensemble else ()

    def until(self, condition, what):
        """Returns the first status for which `condition` holds."""

        def check():
            assert self.run.process.poll() is None, f"the job ended before {what}:\n{self.run.output}"
            status = self.run.status()
            return status if status and condition(status) else None

        return self.wait(check, what)

    def wait(self, condition, what):
        """Looks less often than other tests do, since several jobs share the cores."""
        return wait_until(
            lambda: condition() or time.sleep(0.2), lambda: f"{what}:\n{self.run.output}", PATIENCE
        )

    def steps_go_on(self, more=2):
        """Needs no coordinator."""
        goal = steps_seen_by_workers(self.folder) + more
        self.wait(lambda: steps_seen_by_workers(self.folder) > goal, "steps")

    def is_whole(self, status):
        layout = self.layout
        due = {f"worker-{n}" for n in range(layout.workers)} | {f"server-{n}" for n in range(layout.servers)}
        due = (due - self.left) | ({"guest"} if layout.guest else set())
        assert not self.guest or self.guest.process.poll() is None, self.guest.output
        rows = [row for row in status["workers"] + status["servers"] if row["state"] in AT_WORK]
        working = {row["id"] for row in rows if row.get("share") or row.get("bytes_held")}
        copies = 2 if self.update == "servers" else 1
        return status["state"] == "running" and due <= working and status["replicas"] >= copies

    def until_whole(self, after_view=0):
        """Waits until the job could take any single failure, and has taken steps in that state."""
        self.until(lambda status: status["view"] > after_view and self.is_whole(status), "a whole team")
        if self.outlives:
            self._until_it_outlives_its_launcher()
        while True:
            first = self.until(self.is_whole, "a whole team")
            self.status = self.until(lambda status, goal=first["step"] + 1: status["step"] > goal, "steps")
            if self.status["view"] == first["view"] and self.is_whole(self.status):
                return

    def _until_it_outlives_its_launcher(self):
        def stands_by(_):
            told = [event for event in self.run.events() if event["kind"] in ("standby", "exposed")]
            return told and told[-1]["kind"] == "standby" and not (self.copy / "status_url").exists()

        def has_copy(_):
            with contextlib.suppress(FileNotFoundError):
                return self.deputy() and (self.copy / "events.jsonl").stat().st_size >= size

        self.until(stands_by, "the standby")
        size = (self.run.out / "events.jsonl").stat().st_size
        self.until(has_copy, "the deputy to have its copy")
        switch = self.network.switch
        self.until(lambda _: all(switch.call(is_serving, peer) for peer in self.voters), "three ZooKeepers")

    def finish(self):
        """Stops the job, and checks its weights, its samples, and that nothing is left. Returns its steps."""
        self.run.process.send_signal(signal.SIGINT)
        steps = self.run.wait(130, PATIENCE).result["steps"]
        assert steps >= self.status["step"], self.run.output
        check_checkpoint(self.run.out / "checkpoints" / f"step-{steps:08d}")
        if self.guest:
            self.guest.wait(130, PATIENCE)
        wait_until(
            lambda: not self._leftovers() or time.sleep(1), lambda: f"these to go: {self._leftovers()}", 30
        )
        return steps

    def _leftovers(self):
        """An sshd whose client has lost power is the host's own, and lingers until TCP gives up."""
        found = []
        for process in matching([m for m in self.network.machines if m is not self.service]):
            with contextlib.suppress(psutil.Error):
                found += [] if process.name().startswith("sshd") else [process.cmdline()]
        files = [path for host in self.hosts for path in (host.folder / "tmp").glob("pscluster*")]
        return found + files + [*self.run.out.glob("ticket.json"), *self.run.out.glob(".attach.json")]

    def describe(self):
        """Returns what helps to explain a failure."""
        rows = [
            f"{m.name}: {p.pid} {p.name()} {p.status()}" for m in self.network.machines for p in matching([m])
        ]
        status = self.run and self.run.status()
        return "\n".join([*rows, json.dumps(status and status | {"events": None})])
