"""Keeps three servers voting in a job's own ZooKeeper, so that any one machine may go."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.membership.ensemble import Ensemble, Peer
from pscluster.deploy.membership.voting import appoint, is_serving
from pscluster.deploy.supervise.orders import RunZooKeeper

VOTERS = 3
LOOK_SECONDS = 1.0
HURRY_SECONDS = 0.2
"""The pause between two looks while a voter is missing."""


class Quorum:
    """Owns a thread that has hosts start their servers, and gives those a vote. `Standby` calls it.

    A job starts with only the launcher's server, so that its first step waits for no other. Two more are
    added then, and a voter that stays silent is replaced while the job has hosts to spare.
    """

    def __init__(
        self, ensemble: Ensemble, peers: Mapping[str, Peer], links: Sequence[SupervisorLink], patience: float
    ) -> None:
        """`peers` are the hosts' servers, by label. One that is silent for `patience` seconds is replaced."""
        self.ensemble, self._patience = ensemble, patience
        by_label = {link.name: link for link in links[1:]}
        self._links = {peer: by_label[label] for label, peer in peers.items()}
        """In the order in which the hosts are called on."""
        self.is_whole = False
        """Whether three voters have served at the last look."""
        self._due_by: dict[Peer, float] = {}
        """For each server that was called on, the time at which it is given up unless it has served again."""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="quorum", daemon=True)

    def begin(self) -> None:
        """Later calls do nothing."""
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _keep(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(ConnectionError):
                self._look()
            self._closed.wait(LOOK_SECONDS if self.is_whole else HURRY_SECONDS)

    def _look(self) -> None:
        """Raises ConnectionError if ZooKeeper does not take a change."""
        voters = self.ensemble.voters
        is_founding = len(voters) == 1
        watched = dict.fromkeys((*voters, *self._due_by) if is_founding else voters)
        serving = [peer for peer in watched if is_serving(peer)]
        now = time.monotonic()
        self.is_whole = not is_founding and len(serving) == VOTERS
        # While none serves, this machine may be the one that is cut off, so nobody is blamed.
        self._due_by |= dict.fromkeys(serving or watched, now + self._patience)
        sound = [peer for peer in watched if now < self._due_by.setdefault(peer, now + self._patience)]
        spare = [peer for peer, link in self._links.items() if peer not in watched and link.in_touch]
        called = sorted(spare, key=lambda peer: self._due_by.get(peer, 0))[: max(0, VOTERS - len(sound))]
        if is_founding:
            self._found(serving, called)
        elif called and len(sound) + len(called) == VOTERS:
            self._appoint([*sound, *called])
            self._due_by |= dict.fromkeys(called, now + self._patience)

    def _found(self, serving: Sequence[Peer], called: Sequence[Peer]) -> None:
        """The founder can share its vote only with servers that follow it already."""
        ensemble = self.ensemble
        for peer in called:
            self._due_by[peer] = time.monotonic() + self._patience
            self._links[peer].run_zookeeper(RunZooKeeper(ensemble, peer))
        if len(serving) >= VOTERS:
            self._appoint(serving[:VOTERS])

    def _appoint(self, voters: Sequence[Peer]) -> None:
        ensemble = replace(self.ensemble, voters=tuple(voters))
        appoint(ensemble)
        for peer, link in self._links.items():
            if peer in voters or peer in self._due_by:
                link.run_zookeeper(RunZooKeeper(ensemble, peer))
        self.ensemble = ensemble
