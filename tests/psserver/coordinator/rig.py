"""Members, models and a coordinator that a test drives one event at a time."""

from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import Model, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Member, Seat, View
from pscluster.common.spec.cluster import CheckpointSpec, ClusterSpec
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.machine import Coordinator

MODEL = Model((TensorSpec("weight", (4 * GRAIN,)),), "sgd", steps=100, batch=8)
HYPER = ((0.1, 0.0),)


def member(name, domain=""):
    """Names that start with w are workers'. Each member has a host of its own."""
    return Member(name, name, "worker" if name[0] == "w" else "server", f"host-{name}", 0, domain=domain)


def view_of(number, workers, servers, placement):
    seats = tuple(Seat(worker, 1, 1) for worker in workers), tuple(Seat(server, 1) for server in servers)
    return View(number, *seats, placement, GRAIN, MODEL.digest)


def sent(effects, kind):
    return [effect for effect in effects if isinstance(effect, m.Send) and isinstance(effect.message, kind)]


class Job:
    """Starts a job, whose registry stores every view at once. `effects` has all that the coordinator did."""

    def __init__(self, *names, every=0, model=MODEL, frozen=None, tied=(), **cluster):
        """`frozen` has the digest of each worker whose frozen tensors are not "base"."""
        self.model, self._frozen = model, frozen or {}
        workers = sum(name[0] == "w" for name in names)
        settings = e.CoordinatorSettings(
            ClusterSpec(**cluster),
            workers,
            len(names) - workers,
            m.Welcome("", ""),
            checkpoints=CheckpointSpec(every=every).cadence,
            tied=tied,
        )
        self.now, self.effects, self.registered = 0.0, [], frozenset()
        self.machine = Coordinator(settings, None, 0, self.now)
        for name in names:
            self.join(name)
        self.all_servers_say(lambda number: m.Holding(number, ()))
        self.all_workers_hold(None)
        self.feed(e.Found(self.view.number, None))
        self.all_servers_say(m.Restored)
        assert self.machine.views.active

    @property
    def view(self):
        return self.machine.view

    def feed(self, event):
        effects = self.machine.handle(event, self.now)
        self.effects += effects
        for effect in list(effects):
            if isinstance(effect, e.Publish):
                effects = effects + self.feed(e.Published(effect.view.number))
        return effects

    def hear(self, sender, message, arrays=()):
        return self.feed(e.Heard(sender, message, arrays))

    def register(self, names):
        self.registered = frozenset(names)
        return self.feed(e.Registered(self.registered))

    def join(self, name):
        self.register(self.registered | {name})
        self.hear(name, m.Hello(member(name)))
        digest = self._frozen.get(name, "base") if self.model.frozen else ""
        self.hear(name, m.Ready(self.model, frozen=digest) if name[0] == "w" else m.Ready())

    def kill(self, name):
        self.feed(e.Disconnected(name))
        self.register(self.registered - {name})

    def all_servers_say(self, message):
        for seat in self.view.servers:
            self.hear(seat.member.id, message(self.view.number))

    def all_workers_hold(self, stamp):
        for seat in self.view.workers if self.model.worker_state else ():
            self.hear(seat.member.id, m.HoldsState(self.view.number, stamp, None))

    def restore(self, stamp):
        """Ends a view change in which every member has all of `stamp`, unless it has answered otherwise."""
        self.all_workers_hold(stamp)
        chunks = tuple(Plan(MODEL.tensors, self.view.chunk_values).chunks)
        self.all_servers_say(lambda number: m.Holding(number, ((stamp, chunks),)))
        self.all_servers_say(m.Restored)

    def break_link(self, reporter, peer):
        return self.hear(reporter, m.Broken(self.view.number, peer))

    def wait(self, seconds):
        """Time passes, in which members beat but nothing moves."""
        self.now += seconds
        for name in sorted(self.registered):
            self.hear(name, m.Beat("waiting"))
        return self.feed(e.Tick())
