"""`ps-launch --attach`: follows a job that was left running, and becomes its launcher if it has none."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from pscluster.common.errors import EXIT_STATUS, InputError
from pscluster.common.registry import address_towards
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.gate.opening import open_gate
from pscluster.deploy.hosts.addresses import is_own
from pscluster.deploy.launch.checked_job import CheckedJob
from pscluster.deploy.launch.detach import findable, launcher_of, stop
from pscluster.deploy.launch.folder import lock_folder
from pscluster.deploy.launch.follower import POLL_SECONDS, Follower
from pscluster.deploy.launch.main import conclude, show_result
from pscluster.deploy.launch.monitor import Monitor
from pscluster.deploy.launch.record import HostRecord, JobRecord, read_record
from pscluster.deploy.launch.standby import Standby
from pscluster.deploy.membership import private_zookeeper
from pscluster.deploy.membership.tickets import write_ticket
from pscluster.deploy.options import LaunchOptions
from pscluster.deploy.status.client import job_id_in
from pscluster.deploy.status.progress import Display
from pscluster.worker.compat.hooks import Hooks
from pscluster.worker.data.inspect import stored_data


def attach(path: Path, *, stopping: bool = False) -> int:
    """Returns the job's exit status once it has ended, which with `stopping` it is told to.

    Raises InputError or JobFailed.
    """
    folder, display = RunFolder(path.absolute()), Display()
    if not folder.is_run():
        raise InputError(f"--attach {path}: this is not a run's folder; name the one that the job was given")
    if launcher_of(folder, "--attach"):
        _watch(folder, display)
    if folder.record.exists():
        lock = lock_folder(folder, shared=False)
        try:
            return _take_over(folder, read_record(folder), display, stopping)
        finally:
            os.close(lock)
    if not (result := folder.read_result()) or result.get("state") not in EXIT_STATUS:
        raise InputError(f"--attach {path}: its job has ended with its launcher; go on with --resume")
    show_result(display, folder, result, [])
    return EXIT_STATUS[result["state"]]


def _watch(folder: RunFolder, display: Display) -> None:
    """Shows a job for as long as its launcher lives, as after `--detach`. Ctrl-C stops the job."""
    follower = Follower(folder, job_id_in(folder) or "", None, display, show_end=False)
    try:
        while launcher_of(folder, "--attach"):
            follower.job_id = follower.job_id or job_id_in(folder) or ""
            if status := follower.fetch_status(1.0):
                follower.show_status(status)
            follower.show_events()
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        stop(folder.path)
    follower.finish()


def _take_over(folder: RunFolder, record: JobRecord, display: Display, stopping: bool) -> int:
    charter, ticket = record.hosts[0].members[0].charter, record.ticket
    assert charter is not None
    spec = JobSpec.model_validate_json(charter.job)
    *links, deputy = [_moved_here(host, folder).link(record.files) for host in record.hosts]
    with contextlib.ExitStack() as stack:
        stack.enter_context(findable(folder))
        stack.enter_context(write_ticket(folder, ticket))
        if (ensemble := record.plan.ensemble) and is_own(ensemble.founder.address):
            command, log = private_zookeeper.find(), folder.logs / "zookeeper.log"
            stack.enter_context(private_zookeeper.ensemble_server(command, ensemble, ensemble.founder, log))
        if spec.cluster.listen or any(link.terms and link.terms.tunnel for link in links):
            gate = _open_gate_again(stack, spec.cluster, record, folder, display)
            for link in links:
                link.gate = gate
        follower = Follower(folder, ticket.job_id, _hooks(spec, folder), display, show_end=False)
        follower.catch_up()
        standby = Standby(deputy, links, record, folder)
        monitor = Monitor(links, follower, spec.cluster, script=bool(spec.script), standby=standby)
        result = conclude(folder, monitor.run(stopping=stopping), follower.status)
    shutil.rmtree(folder.before_resume, ignore_errors=True)
    show_result(display, folder, result, record.resume_words)
    return EXIT_STATUS[result["state"]]


def _open_gate_again(
    stack: contextlib.ExitStack, cluster: ClusterSpec, record: JobRecord, folder: RunFolder, display: Display
) -> tuple[str, int]:
    """Returns where the gate listens. If its port cannot be had, it opens on loopback, for the tunnels."""
    parcel = replace(record.parcel, files=record.files)
    try:
        return stack.enter_context(open_gate(cluster, record.ticket, parcel, folder))
    except InputError as error:
        display.line(f"no outside machine can join any more: {error}", error=True)
    closed = cluster.model_copy(update={"listen": None})
    return stack.enter_context(open_gate(closed, record.ticket, parcel, folder))


def _moved_here(host: HostRecord, folder: RunFolder) -> HostRecord:
    """Returns the record of a supervisor as it must be now, if that runs on this machine.

    The folder may have been moved since the launch, and a laptop may have got another address.
    """
    if host.route.via != "local":
        return host
    members = []
    for config in host.members:
        address = config.address if is_own(config.address or "") else address_towards(config.registry)
        charter = config.charter and replace(config.charter, out=str(folder.path), out_link=folder.follow())
        members.append(replace(config, address=address, charter=charter))
    return replace(host, members=members, python=sys.executable)


def _hooks(spec: JobSpec, folder: RunFolder) -> Hooks | None:
    """Returns the hooks of a job that logs or exports as Caffe or SINGA do. They need its model."""
    if spec.script or not (spec.train.display or spec.checkpoint.export):
        return None
    return CheckedJob.open(LaunchOptions(str(folder.job))).with_model(stored_data(folder)).hooks(folder)
