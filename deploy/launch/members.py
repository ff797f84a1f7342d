"""The members that a launcher has started, and which of them it still counts on."""

from collections.abc import Sequence

from msgspec.structs import replace

from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.supervise.orders import Exited, Signal, StartMembers


class Members:
    """Knows each member's role, and starts further ones through their links. The monitor calls it."""

    def __init__(self, links: Sequence[SupervisorLink]) -> None:
        """The first link's supervisor runs the coordinators."""
        self._links = links
        self.roles = {config.name: config.role for link in links for config in link.members}
        self.living = set(self.roles)
        """The members that run, or will be started again."""
        self.refusal: str | None = None
        """Why the first member that has refused its input cannot run."""

    def count_living(self, role: str) -> int:
        return sum(self.roles[name] == role for name in self.living)

    def note_refusal(self, exited: Exited) -> None:
        if exited.status == 2 and not exited.dismissed:
            self.refusal = self.refusal or f"{exited.name} cannot run: {exited.how}"

    def add_servers(self, planned: int) -> None:
        """Starts the further servers that the coordinator wants, now that it knows the model."""
        names = {f"server-{number}" for number in range(planned)}
        for config in [config for link in self._links for config in link.call_up(names)]:
            self.roles[config.name] = config.role
            self.living.add(config.name)

    def add_coordinator(self, why: str) -> None:
        """Starts a second coordinator, which leads as soon as the first one's session has ended."""
        first = self._links[0].members[0]
        name = f"coordinator-{sum(role == 'coordinator' for role in self.roles.values())}"
        self.roles[name] = "coordinator"
        self.living.add(name)
        self._links[0].order(StartMembers([replace(first, name=name, note=why)]))

    def restart_coordinator(self, why: str) -> None:
        """Plans a new supervisor on this machine, with the first coordinator and no other."""
        first = self._links[0]
        self.living -= {name for name, role in self.roles.items() if role == "coordinator"}
        self.living.add(first.members[0].name)
        first.restart_later(self.living, why)
        first.away = False

    def signal_coordinators(self, number: int) -> None:
        for name in self.living:
            if self.roles[name] == "coordinator":
                self._links[0].order(Signal(name, number))
