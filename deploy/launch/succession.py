"""Chooses the host of the launcher's deputy, and another one when that host stays away."""

import contextlib
import json
import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from pscluster.common.net.keys import Keys
from pscluster.common.registry import znodes
from pscluster.deploy.hosts.remote_process import end_all
from pscluster.deploy.hosts.supervisor_link import RemoteTerms, SupervisorLink
from pscluster.deploy.launch.run_copy import STANDBY
from pscluster.deploy.membership.tickets import Ticket

DEPUTY = "pscluster.deploy.launch.deputy"
RETRY_SECONDS = 1.0
SESSION_SECONDS = 10.0


def deputy_link(links: Sequence[SupervisorLink], label: str, number: int = 1) -> SupervisorLink:
    """Returns the link to the job's deputy of this `number`. Its one member is the standby coordinator."""
    host, first = _host(links, label), links[0].members[0]
    assert first.charter and host.terms
    job, suffix = json.loads(first.charter.job), f"-{number}" if number > 1 else ""
    job["cluster"] |= {"status_address": "127.0.0.1", "status_port": 0}  # The job's own are this machine's.
    member = [*host.members, *host.reserve][0]
    config = replace(
        first,
        name=STANDBY + suffix,
        host=member.host,
        address=member.address,
        charter=replace(first.charter, job=json.dumps(job)),
        note="the loss of the launcher",
    )
    terms = RemoteTerms(first.job_id + suffix, host.terms.start_seconds, host.terms.patience, lasting=True)
    return SupervisorLink(label, [config], host.route, host.python, terms, DEPUTY)


def _host(links: Sequence[SupervisorLink], label: str) -> SupervisorLink:
    return next(link for link in links[1:] if link.name == label)


class Succession:
    """Replaces a deputy that stays away, and owns the links to former ones. `Standby` calls it.

    A deputy that is only cut off would stand for election with a stale copy, of which no launcher would
    know. So its coordinator is barred in the registry before another deputy is started.
    """

    def __init__(
        self, links: Sequence[SupervisorLink], labels: Sequence[str], ticket: Ticket, patience: float
    ) -> None:
        """`labels` are the hosts that may have the deputy. One is replaced after `patience` seconds away."""
        self._links, self._ticket, self._patience = links, ticket, patience
        self._hosts = [_host(links, label) for label in labels]
        self._here_at = time.monotonic()
        self._barring: threading.Thread | None = None
        self._is_barred = False
        self._unfit: set[SupervisorLink] = set()
        """The hosts that have answered while their deputy has failed, as on a full disk."""
        self._former: list[SupervisorLink] = []
        self._dismissed: set[SupervisorLink] = set()

    @property
    def under_way(self) -> bool:
        return self._barring is not None

    def tend(self, deputy: SupervisorLink, *, is_sure: bool) -> SupervisorLink | None:
        """Returns the link to a new deputy, once `deputy` cannot lead any more.

        `is_sure` says that the launcher leads the job, and that it is not the one which is cut off.
        """
        now, own = time.monotonic(), _host(self._links, deputy.name)
        # A deputy that is silent on a host that answers may only be busy with a large checkpoint.
        if not (is_sure and deputy.process) or deputy.in_touch or (own.in_touch and not deputy.away):
            self._here_at = now
        answering = [host for host in self._hosts if host is not own and host.in_touch]
        others = [host for host in answering if host not in self._unfit] or (
            [] if own.in_touch else answering
        )
        if self._barring is None and others and now - self._here_at > self._patience:
            if own.in_touch:
                self._unfit.add(own)
            self._barring = threading.Thread(target=self._bar, args=[deputy], name="barring", daemon=True)
            self._barring.start()
        if self._barring is None or self._barring.is_alive() or not is_sure:
            return None
        self._barring, self._here_at = None, now
        if not self._is_barred:
            return None
        deputy.hang_up()
        self._former.append(deputy)
        number = int(deputy.members[0].name.removeprefix(STANDBY).lstrip("-") or 1) + 1
        return deputy_link(self._links, [*others, own][0].name, number)

    def clear_former(self) -> None:
        """Has each former deputy end and remove its copy, once its host answers again."""
        for link in self._former:
            if link not in self._dismissed and _host(self._links, link.name).in_touch:
                self._dismissed.add(link)
                link.dismiss()

    def close(self) -> None:
        end_all([link.process for link in self._dismissed if link.process])

    def _bar(self, deputy: SupervisorLink) -> None:
        """Tries until the registry answers, since an attempt that got no answer may have had its effect."""
        ticket, name = self._ticket, deputy.members[0].name
        while True:
            client = znodes.make_client(ticket.registry, Keys(ticket.secret, ticket.job_id), SESSION_SECONDS)
            with contextlib.suppress(*znodes.NO_ANSWER), znodes.connected(client):
                self._is_barred = znodes.bar(client, f"{znodes.BASE}/{ticket.job_id}", name)
                return
            time.sleep(RETRY_SECONDS)
