"""Sessions of one job, in this process or in another that can be frozen and killed."""

import secrets
import sys
import threading
import time

from pscluster.common.net.keys import Keys
from pscluster.common.protocol.view import View
from pscluster.common.registry import open_registry
from pscluster.common.registry.base import Leader, Terms, Unavailable

SECRET = "the tests' secret"
SHORT, LONG = 1.0, 60.0
"""Session timeouts: one to wait out, and one that no test waits out."""
PATIENCE = 30


def candidate(name):
    return Leader(name, f"tcp://{name}:1", Terms(True, False, 4.0, 6.0, 120.0))


def view(number, model="a"):
    return View(number, (), (), (), 1024, model)


def leader_of(session):
    return session.leader.id if session.leader else None


def persist(call):
    """`Unavailable` allows any call to be repeated, and a busy machine can cause it."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return call()
        except Unavailable:
            assert time.monotonic() < deadline, "the registry stayed unavailable"
            time.sleep(0.05)


class Job:
    def __init__(self, address=None):
        self.address, self.id = address, f"job-{secrets.token_hex(4)}"
        self.keys = Keys(SECRET, self.id)
        self._cues = {}

    def open(self, timeout=LONG, keys=None):
        cue = threading.Event()
        session = open_registry(self.address, self.id, keys or self.keys, timeout, cue.set)
        self._cues[session] = cue
        return session

    def until(self, session, condition):
        """Looks only when `on_change` is called, so a change that is not announced fails the test."""
        cue, deadline = self._cues[session], time.monotonic() + PATIENCE
        while not condition(session):
            assert cue.wait(max(0, deadline - time.monotonic())), vars(session)
            assert time.monotonic() < deadline, vars(session)
            cue.clear()
        return session

    def member(self, name, **options):
        session = self.open(**options)
        session.register(name)
        return session

    def standby(self, name, **options):
        session = self.open(**options)
        session.campaign(candidate(name))
        return self.until(session, leader_of)

    def leader(self, name, replaces="", **options):
        session = self.open(**options)
        session.campaign(candidate(name), replaces)
        return self.until(session, lambda s: leader_of(s) == name)

    def elsewhere(self, kind, name):
        """The command of a process that is a `member` or a `candidate`."""
        return [sys.executable, "-m", __name__, self.address, self.id, kind, name]

    def close(self, session):
        del self._cues[session]
        session.close()

    def close_all(self):
        for session in list(self._cues):
            self.close(session)


if __name__ == "__main__":
    address, job_id, kind, name = sys.argv[1:]
    own = open_registry(address, job_id, Keys(SECRET, job_id), SHORT, lambda: None)
    own.register(name) if kind == "member" else own.campaign(candidate(name))
    time.sleep(10 * PATIENCE)
