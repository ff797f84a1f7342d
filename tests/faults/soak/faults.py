"""The soak's kinds of fault. Each asserts that it has fired, and waits until the job is whole again."""

import contextlib
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from tests.faults.soak.scene import GATE_PORT, PATIENCE, matching
from tests.harness import wait_until

GATE = "pscluster.deploy.gate.process"


class Fault(NamedTuple):
    weight: float
    applies: Callable
    strike: Callable


FAULTS = {}


def fault(name, weight, applies=lambda scene: True, **settings):
    def register(function):
        FAULTS[name] = Fault(weight, applies, lambda scene, chance: function(scene, chance, **settings))
        return function

    return register


def has_hosts(scene):
    return bool(scene.hosts)


def has_guest(scene):
    return scene.layout.guest


def has_gate(scene):
    return scene.layout.guest or bool(scene.layout.tunnelled)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def end(process, number=signal.SIGKILL):
    process.send_signal(number)
    wait_until(lambda: is_gone(process), f"{process} to end", PATIENCE)


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, f"{process} to freeze")
    yield
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def goes_on_without(scene, rows):
    """Waits until none of these members is at work, and the others take steps."""
    gone = {row["incarnation"] for row in rows}

    def is_without(status):
        there = [m for m in status["workers"] + status["servers"] if m["state"] not in ("lost", "left")]
        return status["state"] == "running" and not gone & {member["incarnation"] for member in there}

    assert gone
    scene.until(lambda status: status["view"] > scene.status["view"] and is_without(status), f"{gone} to go")
    scene.steps_go_on(1)


def recovers(scene):
    """Only a fault that has fired changes the view."""
    scene.until_whole(scene.status["view"])


def on(scene, host):
    return [m for role in ("workers", "servers") for m in scene.members(role) if m["host"] == host.name]


def some_host(scene, chance):
    return chance.choice([host for host in scene.hosts if on(scene, host)])


def can_spare(role):
    """A member that has left stays away, so only one that shares its host with another of its role may."""

    def spare(scene):
        rows = [member for member in scene.members(role) if member["id"] not in scene.left]
        crowded = [m for m in rows if m["id"] != "guest" and sum(o["host"] == m["host"] for o in rows) > 1]
        return [] if any(name.startswith(role[:-1]) for name in scene.left) else crowded

    return spare


@fault("kill -9 a worker", 14, role="workers")
@fault("kill -9 a server", 14, role="servers")
def kill_member(scene, chance, role):
    end(psutil.Process(chance.choice(scene.members(role))["pid"]))
    recovers(scene)


@fault("SIGTERM a worker", 2, can_spare("workers"), role="workers")
@fault("SIGTERM a server", 2, can_spare("servers"), role="servers")
def dismiss_member(scene, chance, role):
    member = chance.choice(can_spare(role)(scene))
    scene.left.add(member["id"])
    end(psutil.Process(member["pid"]), signal.SIGTERM)
    recovers(scene)


@fault("freeze a worker", 4, role="workers")
@fault("freeze a server", 4, role="servers")
def freeze_member(scene, chance, role):
    member = chance.choice(scene.members(role))
    with frozen(psutil.Process(member["pid"])):
        goes_on_without(scene, [member])
    recovers(scene)


@fault("kill -9 the coordinator", 4, number=signal.SIGKILL)
@fault("SIGTERM the coordinator", 2, number=signal.SIGTERM)
def end_coordinator(scene, _, number):
    end(psutil.Process(scene.status["coordinator"]["pid"]), number)
    recovers(scene)


@fault("freeze the coordinator", 2)
def freeze_coordinator(scene, _):
    pid = scene.status["coordinator"]["pid"]
    with frozen(psutil.Process(pid)):
        scene.steps_go_on()
        scene.until(lambda status: status["coordinator"]["pid"] != pid, "another coordinator")
    recovers(scene)


def some_zookeeper(scene, chance):
    address = chance.choice([peer.address for peer in scene.voters] or [scene.service.address])
    return matching([machine for machine in scene.network.machines if machine.address == address], "java")[0]


@fault("kill -9 a ZooKeeper server", 3, has_hosts)
def kill_zookeeper(scene, chance):
    end(some_zookeeper(scene, chance))
    scene.steps_go_on()
    if scene.zookeeper:
        scene.zookeeper.stop()
        scene.zookeeper.start()
    scene.until_whole()


@fault("freeze a ZooKeeper server", 2, has_hosts)
def freeze_zookeeper(scene, chance):
    with frozen(some_zookeeper(scene, chance)):
        time.sleep(chance.uniform(0.5, 6))
        scene.steps_go_on()
    time.sleep(1)
    scene.until_whole()


@fault("freeze the launcher", 2)
def freeze_launcher(scene, chance):
    """On one machine the registry lives in that process."""
    with frozen(psutil.Process(scene.run.process.pid)):
        time.sleep(chance.uniform(0.5, 6))
        scene.steps_go_on()
    scene.until_whole()


@fault("kill -9 the standby", 2, has_hosts, number=signal.SIGKILL)
@fault("SIGTERM the standby", 1, has_hosts, number=signal.SIGTERM)
def end_deputy(scene, _, number):
    end(scene.deputy(), number)
    scene.until_whole()


@fault("freeze the standby", 1, has_hosts)
def freeze_deputy(scene, chance):
    with frozen(scene.deputy()):
        time.sleep(chance.uniform(0.5, 6))
        scene.steps_go_on()
    scene.until_whole()


@fault("kill -9 a host's supervisor", 2, has_hosts)
def kill_supervisor(scene, chance):
    end(psutil.Process(on(scene, some_host(scene, chance))[0]["pid"]).parent())
    recovers(scene)


@contextlib.contextmanager
def cut_off(scene, machine, *, power=False):
    scene.network.isolate(machine)
    if power:
        assert machine.kill()
    yield
    scene.network.heal()


@fault("cut a host off", 4, has_hosts, power=False)
@fault("a host loses power", 3, has_hosts, power=True)
def lose_host(scene, chance, power):
    host = some_host(scene, chance)
    with cut_off(scene, host, power=power):
        goes_on_without(scene, on(scene, host))
    recovers(scene)


def standby_can_move(scene):
    return has_hosts(scene) and scene.events("standby")[-1]["host"] != scene.layout.spared


@fault("the standby's host stays away", 0.7, standby_can_move)
def lose_deputy(scene, chance):
    """Where no other host can run ZooKeeper, the job cannot outlive its launcher until that one is back."""

    def is_replaced(_):
        if len(scene.hosts) - bool(scene.layout.tunnelled) > 2:
            return scene.events("standby")[-1]["host"] != name
        return any("gets a copy" in event["text"] for event in scene.events("host")[earlier:])

    name, earlier = scene.events("standby")[-1]["host"], len(scene.events("host"))
    with cut_off(scene, scene.machine(name), power=chance.random() < 0.5):
        goes_on_without(scene, on(scene, scene.machine(name)))
        scene.until(is_replaced, "another deputy")
    recovers(scene)


@fault("break an ssh connection", 2, has_hosts, tunnel=False)
@fault("break an ssh tunnel", 4, lambda scene: scene.layout.tunnelled, tunnel=True)
def break_ssh(scene, chance, tunnel):
    name = scene.layout.tunnelled if tunnel else chance.choice(scene.hosts[1:3]).name
    clients = matching([scene.network.switch], "ssh", name)
    assert clients
    for client in clients:
        end(client)
    scene.until_whole(scene.status["view"] if tunnel else 0)


@fault("break a connection at the gate", 4, has_guest)
def break_at_gate(scene, chance):
    def ports():
        """The guest's ports of the connections that both ends have. The router keeps their numbers."""
        here = switch.shell(f"ss -Htn state established sport = {GATE_PORT}").splitlines()
        there = scene.outside.shell(f"ss -Htn state established dport = {GATE_PORT}").splitlines()
        ends = (line.split()[3] for line in here), (line.split()[2] for line in there)
        return sorted(set.intersection(*({end.rpartition(":")[2] for end in own} for own in ends)))

    switch = scene.network.switch
    port = chance.choice(ports())
    rules = f"tcp sport {port} reject with tcp reset; tcp dport {port} reject with tcp reset;"
    chains = [
        f"chain {hook} {{ type filter hook {hook} priority 2; tcp flags & rst != 0 accept; {rules} }}"
        for hook in ("input", "output")
    ]
    switch.shell("nft -f -", "\n".join(["table inet broken {", *chains, "}"]))
    scene.wait(lambda: port not in ports(), "the connection to break")
    switch.shell("nft delete table inet broken")
    scene.until_whole()


@fault("kill -9 the gate", 2, has_gate)
def kill_gate(scene, _):
    found = matching([scene.network.switch], GATE)
    gate = next(own for own in found if own.parent() in found)  # The other one starts it again.
    end(gate)
    recovers(scene)


def guest(scene):
    return [member for member in scene.members("workers") if member["id"] == "guest"]


@fault("cut the guest off", 2, has_guest)
def cut_guest(scene, _):
    with cut_off(scene, scene.router):
        goes_on_without(scene, guest(scene))
    recovers(scene)


@fault("the guest leaves and comes back", 2, has_guest, abruptly=False)
@fault("the guest dies and comes back", 2, has_guest, abruptly=True)
def replace_guest(scene, _, abruptly):
    if abruptly:
        assert scene.guest.process.pid in scene.outside.kill()
    else:
        scene.guest.process.terminate()
    scene.guest.wait(-signal.SIGKILL if abruptly else 0)
    goes_on_without(scene, guest(scene))
    scene.start_guest()
    recovers(scene)


@fault("the launcher's machine loses power", 2, has_hosts, how="power")
@fault("kill -9 the launcher", 1.5, has_hosts, how="kill")
@fault("cut the launcher's machine off", 1.5, has_hosts, how="cut")
def lose_launcher(scene, _, how):
    network, copy = scene.network, scene.copy
    if how != "kill":
        network.isolate(network.switch)
    if how == "power":
        assert scene.run.process.pid in network.switch.kill()
    elif how == "kill":
        scene.run.process.kill()
    scene.wait((copy / "status_url").exists, "the standby to lead")
    scene.steps_go_on(3)
    network.heal()
    if how != "cut":
        scene.run.process.wait()
        scene.attach()
    scene.wait(lambda: not (copy / "status_url").exists(), "the launcher to take the job back")
    recovers(scene)
