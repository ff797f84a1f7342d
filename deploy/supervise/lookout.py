"""Watches a job in its registry while the launcher is away, so that no process outlives the job."""

import os
import signal
import time

import msgspec

from pscluster.common.net.keys import Keys
from pscluster.common.registry import open_registry
from pscluster.deploy.stop_signals import die_with
from pscluster.deploy.supervise.orders import Outlast

POLL_SECONDS = 0.2
LINGER_SECONDS = 3.0
"""After the job's end a host keeps its ZooKeeper server for so long, so that all hosts see that end."""


class Verdict(msgspec.Struct, frozen=True):
    ended: bool
    """Whether a coordinator has ended the job. Otherwise none has been seen for too long."""


class Lookout:
    """Owns a process that exits when the job is over. An `Uplink` has one while its launcher is silent.

    It is a process because a registry needs threads, which a supervisor must not have.
    """

    def __init__(self, terms: Outlast) -> None:
        parent, self._pid = os.getpid(), os.fork()
        if not self._pid:
            status = 1
            try:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                die_with(parent, "lookout")
                os.closerange(3, os.sysconf("SC_OPEN_MAX"))
                status = 0 if _sees_the_end(terms) else 1
            finally:
                os._exit(status)

    def poll(self) -> Verdict | None:
        """Returns None while the job goes on. Raises ChildProcessError if the process was killed."""
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if pid and os.WIFSIGNALED(status):
            raise ChildProcessError
        return Verdict(ended=status == 0) if pid else None

    def close(self) -> None:
        """Ends a process that has given no verdict."""
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def _sees_the_end(terms: Outlast) -> bool:
    ticket = terms.ticket
    keys = Keys(ticket.secret, ticket.job_id)
    registry = open_registry(ticket.registry, ticket.job_id, keys, terms.session_timeout, lambda: None)
    led_at = time.monotonic()
    while not registry.ended:
        if registry.leader and not registry.problem:
            led_at = time.monotonic()
        elif time.monotonic() - led_at > terms.recovery_timeout:
            return False
        time.sleep(POLL_SECONDS)
    time.sleep(LINGER_SECONDS)
    return True
