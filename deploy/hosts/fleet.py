"""A job on several hosts, up to its start: who they are, what they have, and what each is given."""

import dataclasses
import hashlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pscluster.common.errors import InputError
from pscluster.common.node import NodeConfig
from pscluster.common.spec.load import LoadedJob
from pscluster.deploy.hosts import preflight, probe, routes, sending, slurm, wheel
from pscluster.deploy.hosts.data_check import check_local_batch, compare_data
from pscluster.deploy.hosts.launcher_address import far_hosts, launcher_address
from pscluster.deploy.hosts.link_check import Links, check_links
from pscluster.deploy.hosts.packages import script_packages
from pscluster.deploy.hosts.port_check import check_ports
from pscluster.deploy.hosts.preflight import Survey
from pscluster.deploy.hosts.standby_plan import LEAST_HOSTS, StandbyPlan, plan_standby
from pscluster.deploy.hosts.supervisor_link import RemoteTerms, SupervisorLink
from pscluster.deploy.placement import multi_host
from pscluster.deploy.placement.devices import Devices
from pscluster.deploy.placement.multi_host import HostEntry
from pscluster.deploy.placement.one_host import Deployment, Slot
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.script.modules import module_file
from pscluster.worker.tools.terminal import Tell


class Fleet:
    """The hosts of one launch. It owns what is known of each, and the files that each will be sent.

    `prepare` calls `plan`, or `plan_unseen` in a dry run, and both may raise InputError. `start` then calls
    `links`.
    """

    def __init__(
        self, job: LoadedJob, entries: Sequence[HostEntry], file: Path | None, ssh: str | None
    ) -> None:
        self._job, self._spec, self._cluster = job, job.spec, job.spec.cluster
        self._source = str(file) if file else "the Slurm allocation"
        self._insisted = [key for key in ("workers", "servers") if job.origins.override_of(("cluster", key))]
        self._notices: list[str] = []
        variables = routes.exports(self._cluster.env, self._notices)
        large = sending.large_weights(self._spec)
        self._plugins = [source for _, source in sending.read_plugins(self._spec)]
        self._surveys: dict[str, Survey] = {}
        self._may_outlast = bool(file) and len(entries) >= LEAST_HOSTS
        for entry in entries:
            patience = self._cluster.recovery_timeout
            route = (
                routes.route_to(entry, ssh, variables, patience) if file else slurm.route_to(entry, variables)
            )
            self._surveys[entry.label] = Survey(entry, route, self._question(entry, route, large))
        self.all_here = all(survey.route.via == "local" for survey in self._surveys.values())
        if ssh is not None and self.all_here:
            self._notices.append("--ssh is not used, since localhost is started directly")
        self.address = "127.0.0.1"
        """This machine's, as the hosts reach it."""
        self.wiring = Links()
        """Which hosts need a tunnel to the job's gate, once they have been asked."""
        self.data: DataInfo | None = None
        self.devices: dict[str, Devices] = {}
        """By the slots' `host`, once the hosts have been asked."""
        self.standby: StandbyPlan | None = None
        """Who stands in for this machine, if the job can outlive it."""
        self.parcel = sending.Parcel()
        """What the hosts are sent, once they have been asked."""

    def _question(self, entry: HostEntry, route: routes.HostRoute, own_weights: list[str]) -> probe.Question:
        data = self._spec.data
        return probe.Question(
            via=route.via,
            name=entry.name,
            addr=entry.addr,
            gpus=multi_host.may_use_gpus(self._cluster, entry),
            zookeeper=None if route.via == "ssh" else self._cluster.zookeeper,  # A tunnel may lead there.
            ports=self._cluster.port_range,
            job=self._spec.model_dump_json() if data and entry.workers != 0 else "",
            only_with_gpu=multi_host.needs_gpu(self._cluster, entry),
            thorough=bool(data and data.local),
            data=entry.data,
            home=os.path.realpath(os.path.expanduser("~")),
            own_weights=own_weights,
            plugins=self._plugins,
            offer_peer=self._may_outlast and not self._cluster.zookeeper,
        )

    def plan_unseen(self) -> Deployment:
        """Returns the deployment that the hosts file suggests, without contacting any host."""
        sites = [multi_host.unseen(self._cluster, survey.entry) for survey in self._surveys.values()]
        deployment = multi_host.across_hosts(self._cluster, sites, self._source, self._insisted, seen=False)
        if any(slot.device == multi_host.UNKNOWN_DEVICE for slot in deployment.slots):
            self._notices.append(
                "no host was contacted: `auto` is a GPU if the host has one, "
                "and a host without a count gets a worker for each"
            )
        return self._completed(deployment, socket.gethostname())

    def plan(self, install: bool, tell: Tell) -> Deployment:
        """Runs the preflight. Of data that all hosts share, one reads everything and the rest compare."""
        surveys, cluster = list(self._surveys.values()), self._cluster
        next((survey for survey in surveys if survey.question.job), surveys[0]).make_thorough()
        self._name_packages(install, tell)
        preflight.ask(surveys, cluster.start_timeout, tell, install=install)
        names: dict[str, str] = {}
        sites = []
        for survey in surveys:
            if facts := survey.facts:
                name = names.setdefault(facts.machine, survey.entry.label)
                # A script brings its own GPU library.
                problem = None if self._spec.script else facts.devices.gpu_problem
                sites.append(
                    multi_host.Site(
                        survey.entry, msgspec.structs.replace(facts.devices, host=name, gpu_problem=problem)
                    )
                )
                survey.add_problem(multi_host.gpu_problem(cluster, sites[-1]))
                if name != survey.entry.label:
                    self._notices.append(f"{survey.entry.label} is the same machine as {name}")
        if any(survey.problems for survey in surveys):
            self._check_data(surveys)
        self.devices = {site.devices.host: site.devices for site in sites}
        deployment = multi_host.across_hosts(cluster, sites, self._source, self._insisted)
        working = [
            self._surveys[label] for label in dict.fromkeys(slot.entry for slot in deployment.of("worker"))
        ]
        if self._spec.data and not any(survey.question.thorough for survey in working):
            working[0].make_thorough()
            preflight.ask(working[:1], cluster.start_timeout, tell)
        self._check_data(working)
        check_local_batch(self._spec, len(deployment.of("worker")))
        self.all_here = not far_hosts(surveys)
        self.address = launcher_address(cluster, surveys)
        deployment = self._connect(deployment, sites, names, tell)
        self.parcel = sending.pack(self._spec, self._job.path, self._notices)
        self._note_oddities()
        deployment = self._completed(deployment, names.get(probe.machine_id(), socket.gethostname()))
        free = {names[s.facts.machine]: s.facts.free_ports for s in self._surveys.values() if s.facts}
        check_ports(cluster, deployment, free, self.wiring.tunnels)
        self.standby = plan_standby(cluster, surveys, deployment, self.address, self.wiring)
        return deployment

    def _connect(
        self, deployment: Deployment, sites: list[multi_host.Site], names: dict[str, str], tell: Tell
    ) -> Deployment:
        """Tries the hosts' links. Returns the deployment, with servers only where all members can reach them.

        If no host is such a place, this machine gets the server.
        """
        cluster, serving = self._cluster, {slot.entry for slot in deployment.of("server")}
        taking_part = {slot.entry: self._surveys[slot.entry] for slot in deployment.slots}
        self.wiring = check_links(cluster, taking_part, serving, self.address)
        self._notices += self.wiring.notices
        if not (unreachable := self.wiring.unreachable):
            return deployment
        sites = [
            site._replace(entry=dataclasses.replace(site.entry, servers=0))
            if site.entry.label in unreachable
            else site
            for site in sites
        ]
        if serving == unreachable:
            entry = HostEntry("localhost", self._source, workers=0)
            if entry.label in self._surveys:
                raise InputError(
                    f"{self._source}: all hosts can reach only this machine, so it must hold the servers; "
                    "remove `servers=0` from the line of localhost"
                )
            survey = self._surveys[entry.label] = Survey(
                entry, routes.HERE, self._question(entry, routes.HERE, [])
            )
            preflight.ask([survey], cluster.start_timeout, tell)
            preflight.report([survey])
            assert survey.facts
            name = names.setdefault(survey.facts.machine, entry.label)
            self.devices[name] = msgspec.structs.replace(survey.facts.devices, host=name)
            sites.append(multi_host.Site(entry, self.devices[name]))
            self._notices.append("no host can hold a server, so this machine does")
        return multi_host.across_hosts(cluster, sites, self._source, self._insisted)

    def _name_packages(self, install: bool, tell: Tell) -> None:
        """Tells the surveys of a script which venv is its own, and with `install` what belongs in that."""
        if not (script := self._spec.script):
            return
        module = self._spec.module
        main, folder = (module_file(module, script), script) if module else (script, os.path.dirname(script))
        packages = script_packages(Path(main), Path(folder)) if install else None
        for notice in packages.notices if packages else ():
            tell(notice)
        for survey in self._surveys.values():
            survey.project = hashlib.sha256(os.fsencode(main)).hexdigest()[:8]
            if packages and survey.entry.workers != 0:
                survey.packages = packages
                survey.question = msgspec.structs.replace(survey.question, needs=packages.needs)

    def _completed(self, deployment: Deployment, here: str) -> Deployment:
        slots = [Slot("coordinator", "coordinator", here), *deployment.slots]
        return Deployment(slots, self._notices + deployment.notices, deployment.reserve)

    def _check_data(self, surveys: Sequence[Survey]) -> None:
        """Reports these hosts' problems with their data, along with all others found so far."""
        self.data = compare_data(self._job, surveys)
        preflight.report(list(self._surveys.values()))

    def _note_oddities(self) -> None:
        surveys = self._surveys.values()
        if other := [s.entry.label for s in surveys if s.facts and s.facts.digest != wheel.code_digest()]:
            self._notices.append(
                f"pscluster on {', '.join(other)} has this version's number but other code; "
                "--install sets up the same"
            )
        for survey in surveys:
            is_given = survey.entry.python or survey.route.via == "local"
            if is_given and survey.facts and survey.facts.lacking and not preflight.is_ours(survey.facts):
                self._notices.append(
                    f"--install leaves {survey.facts.python} on {survey.entry.label} as it is, though it "
                    f"lacks {', '.join(survey.facts.lacking[:5])}; install that there yourself"
                )
        if idle := [s.entry.label for s in surveys if s.entry.data and not (s.findings and s.findings.paths)]:
            self._notices.append(
                f"`data=` has no effect on {', '.join(idle)}, where the job looks for no data file"
            )

    def links(self, members: Sequence[tuple[Slot, NodeConfig]]) -> list[SupervisorLink]:
        """Returns a link for the coordinator's supervisor, which runs here, and one for each host."""
        replace = msgspec.structs.replace
        coordinator = replace(members[0][1], address=self.address)
        hosts = [SupervisorLink(coordinator.host, [coordinator])]
        for label, survey in self._surveys.items():
            facts, own = survey.facts, [config for slot, config in members if slot.entry == label]
            if facts and own:
                address = (
                    self.address
                    if facts.machine == probe.machine_id() and not survey.entry.addr
                    else self.wiring.addresses.get(label, facts.address)
                )
                paths = {**(survey.findings.paths if survey.findings else {}), **self.parcel.paths}
                works = any(config.role == "worker" for config in own)
                terms = self._terms(f"{coordinator.job_id}-{len(hosts)}", label, facts, works)
                own = [replace(config, address=address, paths=paths) for config in own]
                hosts.append(SupervisorLink(label, own, survey.route, facts.python, terms))
        return hosts

    def _terms(self, tag: str, label: str, facts: probe.Facts, works: bool) -> RemoteTerms:
        cluster, tunnel = self._cluster, self.wiring.tunnels.get(label)
        return RemoteTerms(
            tag,
            cluster.start_timeout,
            cluster.recovery_timeout,
            self.parcel.files if works else {},
            self.parcel.weights if works else {},
            lasting=bool(self.standby) and facts.machine != probe.machine_id() and not tunnel,
            tunnel=tunnel,
        )
