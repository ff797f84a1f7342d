"""A coordinator process: it opens its sockets, waits to be elected, and then leads the job."""

import logging
import time

from pscluster.common.errors import Ended, JobFailed
from pscluster.common.net.keys import Keys
from pscluster.common.net.transport import Listener, Network, wait
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.protocol.view import View
from pscluster.common.registry import address_towards, open_registry
from pscluster.common.registry.base import Deposed, Leader, Terms, Unavailable
from pscluster.common.spec.job import JobSpec
from pscluster.psserver.coordinator.inbox import Inbox
from pscluster.psserver.coordinator.leadership import TELL_WAIT_SECONDS, TICK_SECONDS, Leadership

log = logging.getLogger(__name__)


class CoordinatorProcess:
    """Owns a coordinator's sockets and its session. A job may have several of these, of which one leads."""

    def __init__(self, config: NodeConfig, on_progress: OnProgress) -> None:
        assert config.charter is not None
        self._config, self._charter, self._on_progress = config, config.charter, on_progress
        self._spec = JobSpec.model_validate_json(config.charter.job)
        self._inbox = Inbox()
        cluster, keys = self._spec.cluster, Keys(config.secret, config.job_id)
        self._network = Network(
            config.id, keys, encrypt=self._charter.encrypt, link_timeout=cluster.link_timeout
        )
        self._network.ports = cluster.port_range
        address = config.address or address_towards(config.registry)
        self._listener = Listener(self._network, address, config.port, bind=config.bind, control=True)
        self._registry = open_registry(
            config.registry, config.job_id, keys, cluster.session_timeout, self._inbox.waker.wake
        )

    def run(self) -> None:
        """Ends by raising `Ended` or `JobFailed`."""
        try:
            successor = self._campaign() or bool(self._config.note)
            parts = self._config, self._spec, self._listener, self._registry, self._inbox, self._on_progress
            Leadership(*parts, self._read_view(), successor=successor).run()
        except Deposed:
            why = "another coordinator has taken over, or this one's session expired"
            raise Ended(1, why, restart=True, planned=True) from None
        finally:
            self._registry.close()
            self._network.close()

    def _campaign(self) -> bool:
        """Waits to be elected. Returns whether another coordinator was seen to lead."""
        cluster, registry, config = self._spec.cluster, self._registry, self._config
        timeouts = cluster.session_timeout, cluster.link_timeout, cluster.recovery_timeout
        shares = cluster.transport == "auto"
        terms = Terms(self._charter.encrypt, shares, *timeouts, cluster.port_range, cluster.step_timeout)
        registry.campaign(Leader(config.id, self._listener.endpoint, terms), config.replaces)
        fine_at, standby, told = time.monotonic(), False, False
        while not (registry.leader and registry.leader.id == config.id):
            now = time.monotonic()
            if registry.ended or self._inbox.leaving:
                raise Ended(0, "the job has ended" if registry.ended else "it was asked to leave")
            if self._inbox.items and not config.replaces:
                raise Ended(130, "it was interrupted before it led")
            if registry.leader and registry.leader.id != config.replaces and not standby:
                standby = True
                self._on_progress(None)
                log.info("standing by while %s leads", registry.leader.id)
            if not registry.problem or standby:
                fine_at = now
            elif now - fine_at > cluster.start_timeout:
                raise Ended(1, f"gave up after {cluster.start_timeout:g} s: {registry.problem}")
            elif now - fine_at > TELL_WAIT_SECONDS and not told:
                told = True
                log.warning("waiting: %s", registry.problem)
            wait([], self._inbox.waker, TICK_SECONDS)
        return standby

    def _read_view(self) -> View | None:
        deadline = time.monotonic() + self._spec.cluster.recovery_timeout
        while True:
            try:
                return self._registry.read_view()
            except Unavailable as why:
                if time.monotonic() > deadline:
                    raise JobFailed(str(why)) from None
                time.sleep(TICK_SECONDS)
