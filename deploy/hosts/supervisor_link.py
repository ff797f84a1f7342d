"""The launcher's link to the supervisor of one host."""

import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pscluster.common.node import NodeConfig
from pscluster.deploy.hosts.remote_process import ProcessEnd, RemoteProcess
from pscluster.deploy.hosts.routes import HERE, HostRoute, quote
from pscluster.deploy.supervise.orders import Order, Ping, Pong, Report, StartMembers

PING_SECONDS = 1.0
STEADY_SECONDS = 30.0
"""A supervisor that has run so long has earned its restarts back."""
RETRY_SECONDS = 10.0
"""The longest pause between two attempts to reach a lost host."""

Deliver = Callable[["SupervisorLink", Report | str | None], None]
"""Takes a report, a line of other output, or None when the supervisor has gone."""


@dataclass(frozen=True)
class RemoteTerms:
    """What applies to a supervisor beyond a network, which may go silent without ending."""

    setup: Callable[[], Iterable[Order]]
    """Returns the orders that each new supervisor needs before its members start."""
    start_seconds: float
    patience: float
    """After so long a silence, each end gives up on the other."""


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
    ) -> None:
        self.name, self.members = name, tuple(members)
        self._route, self._python, self._terms = route, python, terms
        self.process: RemoteProcess | None = None
        self.away = False
        """Whether a supervisor was lost, and no member has started here since."""
        self._connected = False
        self._waiting: Sequence[NodeConfig] = self.members
        """The members that the next supervisor gets. It is started at `_due_at`."""
        self._due_at = self._began_at = 0.0
        self._losses = 0
        self._reserve: Sequence[NodeConfig] = ()

    def hold_back(self, names: Container[str]) -> None:
        """Keeps these members in reserve. Call it before the supervisor starts."""
        self._reserve = [config for config in self.members if config.name in names]
        self._waiting = self.members = tuple(config for config in self.members if config.name not in names)

    def call_up(self, names: Container[str]) -> list[NodeConfig]:
        """Starts those of these members that are in its reserve, and returns them."""
        called = [config for config in self._reserve if config.name in names]
        self._reserve = [config for config in self._reserve if config.name not in names]
        self.members, self._waiting = (*self.members, *called), [*self._waiting, *called]
        if called and self._connected:
            self.order(StartMembers(called))
        return called

    def start_if_due(self, deliver: Deliver) -> None:
        """`deliver` is called from another thread."""
        if time.monotonic() >= self._due_at:
            self._start(self._waiting, deliver)

    def reconnect(self, deliver: Deliver) -> None:
        """Starts a supervisor without members, unless the host has one."""
        if not self._connected:
            self._start([], deliver)

    def note_member_started(self) -> None:
        self.away = False

    def note_gone(self) -> int:
        """Returns how many supervisors in a row have been lost here."""
        steady = not self.away and time.monotonic() - self._began_at > STEADY_SECONDS
        self._connected, self._losses = False, 1 if steady else self._losses + 1
        return self._losses

    def restart_later(self, living: Container[str]) -> None:
        """Plans a new supervisor for those of its members that are `living`."""
        self._waiting = [
            replace(c, note="the loss of its supervisor") for c in self.members if c.name in living
        ]
        self._due_at = time.monotonic() + min(0.1 * 4 ** min(self._losses - 1, 4), RETRY_SECONDS)
        self.away = True

    def _start(self, members: Sequence[NodeConfig], deliver: Deliver) -> None:
        self._connected, self._began_at, self._due_at = True, time.monotonic(), math.inf
        take, setup = functools.partial(self._take, deliver), self._terms.setup() if self._terms else ()
        if terms := self._terms:
            self.process = RemoteProcess(
                self._route,
                Report,
                take,
                login_seconds=terms.start_seconds,
                patience=terms.start_seconds,
                heartbeat=Ping(terms.patience),
                heartbeat_seconds=min(PING_SECONDS, terms.patience / 4),
            )
        else:
            self.process = RemoteProcess(self._route, Report, take)
        # -P keeps the user's folder, which may hold a numpy.py or a queue.py, off the module path.
        agent = f"{quote(self._python)} -P -m pscluster.deploy.supervise.agent"
        # With one hash seed, a set of strings has one order on all hosts and after a resume.
        script = f'export PYTHONHASHSEED="${{PYTHONHASHSEED:-0}}"; exec {agent}'
        self.process.start(script, itertools.chain(setup, [StartMembers(list(members))]))

    def _take(self, deliver: Deliver, news: Report | str | ProcessEnd) -> None:
        assert self.process
        if isinstance(news, Pong) and self._terms:
            self.process.set_patience(self._terms.patience)
        elif isinstance(news, ProcessEnd):
            if news.error and self.process.began_at is None:
                deliver(self, f"cannot start its supervisor: {news.error}")
            elif news.error:
                deliver(self, f"{news.error}, so the connection is given up")
            deliver(self, None)
        else:
            deliver(self, news)

    def order(self, order: Order) -> None:
        if self.process:
            self.process.send(order)
