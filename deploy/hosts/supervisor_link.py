"""The launcher's link to the supervisor of one host."""

import dataclasses
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pscluster.common.node import NodeConfig
from pscluster.deploy.hosts import sending
from pscluster.deploy.hosts.remote_process import ProcessEnd, RemoteProcess
from pscluster.deploy.hosts.routes import HERE, HostRoute, quote, with_tunnel
from pscluster.deploy.hosts.tunnel import Tunnel
from pscluster.deploy.supervise.orders import (
    Enter,
    Order,
    Outlast,
    Outlasting,
    Ping,
    Pong,
    Report,
    RunZooKeeper,
    StartMembers,
    Tie,
)

AGENT = "pscluster.deploy.supervise.agent"
PING_SECONDS = 0.5
SILENCE_SECONDS = 8.0
"""A supervisor that has not answered its pings for so long is out of touch."""
STEADY_SECONDS = 30.0
"""A supervisor that has run so long has earned its restarts back."""
RETRY_SECONDS = 10.0
"""The longest pause between two attempts to reach a lost host."""

Deliver = Callable[["SupervisorLink", Report | str | None], None]
"""Takes a report, a line of other output, or None when the supervisor has gone."""


@dataclass(frozen=True)
class RemoteTerms:
    """What applies to a supervisor beyond a network, which may go silent without ending."""

    label: str
    """It is the same for each supervisor that one job starts on one host."""
    start_seconds: float
    patience: float
    """After so long a silence, each end gives up on the other."""
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    weights: dict[str, str] = field(default_factory=dict)
    """The files and the weights that the host is sent, as `sending.pieces` takes them."""
    lasting: bool = False
    """Whether the supervisor may be told to outlast the launcher."""
    zookeeper: RunZooKeeper | None = None
    tunnel: Tunnel | None = None

    def setup(self) -> Iterator[Order]:
        """Yields the orders that each new supervisor needs before its members start."""
        yield Enter(self.label, self.start_seconds)
        if self.zookeeper:
            yield self.zookeeper
        yield from sending.pieces(self.files, self.weights)


class SupervisorLink:
    """Starts a host's supervisor, again if need be, and passes orders to it and reports from it.

    It owns the current supervisor's process. The launcher's monitor calls it, and no method blocks.
    """

    def __init__(
        self,
        name: str,
        members: Sequence[NodeConfig],
        route: HostRoute = HERE,
        python: str = sys.executable,
        terms: RemoteTerms | None = None,
        program: str = AGENT,
    ) -> None:
        self.name, self.members = name, tuple(members)
        self.route, self.python, self.terms, self.program = route, python, terms, program
        self.heard_at = -math.inf
        """When a supervisor last reported anything."""
        self._outlast: Outlast | None = None
        self.outlasts = False
        """Whether the present supervisor has said that it will outlast the launcher."""
        self.gate: tuple[str, int] | None = None
        """Where the job's gate listens. A host with a tunnel needs that before its supervisor starts."""
        self._tunnel_port = 0
        self._tunnel_ports = itertools.cycle(terms.tunnel.ports if terms and terms.tunnel else ())
        self.process: RemoteProcess | None = None
        self.away = False
        """Whether a supervisor was lost, and no member has started here since."""
        self.connected = False
        """Whether a supervisor has been started, and is not known to be gone."""
        self._waiting: Sequence[NodeConfig] = self.members
        """The members that the next supervisor gets. It is started at `_due_at`."""
        self._due_at = self._began_at = 0.0
        self._losses = 0
        self.reserve: Sequence[NodeConfig] = ()
        """The servers that are started only if the coordinator asks for them."""

    @property
    def files(self) -> dict[str, bytes]:
        return self.terms.files if self.terms else {}

    @property
    def in_touch(self) -> bool:
        return self.connected and time.monotonic() - self.heard_at < SILENCE_SECONDS

    @property
    def is_lasting(self) -> bool:
        return bool(self.terms and self.terms.lasting)

    def hold_back(self, names: Container[str]) -> None:
        """Keeps these members in reserve. Call it before the supervisor starts."""
        self.reserve = [config for config in self.members if config.name in names]
        self._waiting = self.members = tuple(config for config in self.members if config.name not in names)

    def call_up(self, names: Container[str]) -> list[NodeConfig]:
        """Starts those of these members that are in its reserve, and returns them."""
        called = [config for config in self.reserve if config.name in names]
        self.reserve = [config for config in self.reserve if config.name not in names]
        self.members, self._waiting = (*self.members, *called), [*self._waiting, *called]
        if called and self.connected:
            self.order(self._start_members(called))
        return called

    def outlast(self, terms: Outlast) -> None:
        """Tells this supervisor and each later one to outlast the launcher, unless it depends on that."""
        if self.is_lasting:
            self._outlast = terms
            self.order(terms)

    def tie(self) -> None:
        """Takes back `outlast`."""
        if self._outlast:
            self._outlast = None
            self.order(Tie())

    def run_zookeeper(self, order: RunZooKeeper) -> None:
        """Has this supervisor and each later one run a server. Any thread may call it."""
        assert self.terms
        self.terms = dataclasses.replace(self.terms, zookeeper=order)
        self.order(order)

    def hang_up(self) -> None:
        """Drops the connection, and starts no other."""
        self._due_at, self._outlast = math.inf, None
        if self.process:
            self.process.close()

    def dismiss(self) -> None:
        """Makes a new connection only to end what an earlier one has left running there."""
        self._start([], lambda *_: None)
        self.order(Tie())
        self.pause()

    def pause(self) -> None:
        """Ends the supervisor. No other is started before `restart_later`."""
        self._due_at = math.inf
        if self.process:
            self.process.release()

    def start_if_due(self, deliver: Deliver) -> bool:
        """Returns whether it has started a supervisor. `deliver` is called from another thread."""
        if is_due := time.monotonic() >= self._due_at:
            self._tunnel_port = next(self._tunnel_ports, 0)
            self._start(self._waiting, deliver)
        return is_due

    def reconnect(self, deliver: Deliver) -> None:
        """Starts a supervisor without members, unless the host has one."""
        if not self.connected:
            self._tunnel_port = 0
            self._start([], deliver)

    def note_member_started(self) -> None:
        self.away = False

    def note_gone(self) -> int:
        """Returns how many supervisors in a row have been lost here."""
        steady = not self.away and time.monotonic() - self._began_at > STEADY_SECONDS
        self.connected = self.outlasts = False
        self._losses = 1 if steady else self._losses + 1
        return self._losses

    def restart_later(self, living: Container[str], why: str = "the loss of its supervisor") -> None:
        """Plans a new supervisor for those of its members that are `living`."""
        self._waiting = [replace(c, note=why) for c in self.members if c.name in living]
        self._due_at = time.monotonic() + min(0.1 * 4 ** min(self._losses - 1, 4), RETRY_SECONDS)
        self.away = True

    def _start(self, members: Sequence[NodeConfig], deliver: Deliver) -> None:
        self.connected, self._began_at, self._due_at = True, time.monotonic(), math.inf
        take, setup = functools.partial(self._take, deliver), self.terms.setup() if self.terms else ()
        if terms := self.terms:
            port, gate = self._tunnel_port, self.gate
            self.process = RemoteProcess(
                with_tunnel(self.route, port, gate) if port and gate else self.route,
                Report,
                take,
                login_seconds=terms.start_seconds,
                patience=terms.start_seconds,
                heartbeat=Ping(terms.patience),
                heartbeat_seconds=min(PING_SECONDS, terms.patience / 4),
            )
        else:
            self.process = RemoteProcess(self.route, Report, take)
        # -P keeps the user's folder, which may hold a numpy.py or a queue.py, off the module path.
        agent = f"{quote(self.python)} -P -m {self.program}"
        if terms and terms.lasting:
            agent += f" {quote(terms.label)}"
        # With one hash seed, a set of strings has one order on all hosts and after a resume.
        script = f'export PYTHONHASHSEED="${{PYTHONHASHSEED:-0}}"; exec {agent}'
        outlast = [self._outlast] if self._outlast else []
        self.process.start(script, itertools.chain(setup, outlast, [self._start_members(members)]))

    def _start_members(self, members: Sequence[NodeConfig]) -> StartMembers:
        tunnel = self.terms and self.terms.tunnel
        return StartMembers(tunnel.configure(members, self._tunnel_port) if tunnel else list(members))

    def _take(self, deliver: Deliver, news: Report | str | ProcessEnd) -> None:
        assert self.process
        if not isinstance(news, str | ProcessEnd):
            self.heard_at = time.monotonic()
        if isinstance(news, Pong) and self.terms:
            self.process.set_patience(self.terms.patience)
        elif isinstance(news, Outlasting):
            self.outlasts = True
        elif isinstance(news, ProcessEnd):
            if news.error and self.process.began_at is None:
                deliver(self, f"cannot start its supervisor: {news.error}")
            elif news.error:
                deliver(self, f"{news.error}, so the connection is given up")
            deliver(self, None)
        else:
            deliver(self, news)

    def order(self, order: Order | Iterator[Order]) -> None:
        if self.process:
            self.process.send(order)
