"""What a launcher leaves in the run's folder, so that another one can take over its running job.

Like the ticket, the record holds the job's secret, is open only to its owner, and is removed with the job.
"""

import dataclasses
import json
import os
from typing import Self

import msgspec

from pscluster import __version__
from pscluster.common.errors import InputError
from pscluster.common.node import NodeConfig
from pscluster.common.stored.runfolder import RunFolder, sync_folder, write_whole
from pscluster.deploy.hosts.routes import HostRoute
from pscluster.deploy.hosts.sending import Parcel
from pscluster.deploy.hosts.standby_plan import StandbyPlan
from pscluster.deploy.hosts.supervisor_link import RemoteTerms, SupervisorLink
from pscluster.deploy.membership.tickets import Ticket


class HostRecord(msgspec.Struct, frozen=True):
    """A `SupervisorLink`, without the files, which are the same for all hosts that get them."""

    name: str
    members: list[NodeConfig]
    reserve: list[str]
    route: HostRoute
    python: str
    terms: RemoteTerms | None
    program: str
    gets_files: bool

    @classmethod
    def of(cls, link: SupervisorLink) -> Self:
        members, reserve = [*link.members, *link.reserve], [config.name for config in link.reserve]
        terms, gets_files = link.terms and dataclasses.replace(link.terms, files={}), bool(link.files)
        return cls(link.name, members, reserve, link.route, link.python, terms, link.program, gets_files)

    def link(self, files: dict[str, bytes]) -> SupervisorLink:
        terms = self.terms and dataclasses.replace(self.terms, files=files if self.gets_files else {})
        link = SupervisorLink(self.name, self.members, self.route, self.python, terms, self.program)
        link.hold_back(self.reserve)
        return link


class JobRecord(msgspec.Struct, frozen=True):
    ticket: Ticket
    plan: StandbyPlan
    resume_words: list[str]
    """The options that a resume needs to have the same hosts."""
    hosts: list[HostRecord] = []
    """The first one runs the coordinator, and the last one is the deputy."""
    files: dict[str, bytes] = {}
    parcel: Parcel = msgspec.field(default_factory=Parcel)
    """What the gate hands out, apart from the `files`."""

    def write(self, folder: RunFolder) -> None:
        """Raises OSError."""
        text = json.dumps(msgspec.to_builtins(self))  # Unlike msgspec, it takes text that is not UTF-8.

        def write(path: os.PathLike[str]) -> None:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                file.write(text)

        write_whole(folder.record, write)
        sync_folder(folder.path)


def read_record(folder: RunFolder) -> JobRecord:
    """Raises InputError."""
    try:
        raw = json.loads(folder.record.read_bytes())
        if (version := raw["ticket"]["version"]) != __version__:
            raise InputError(
                f"the job in {folder.path} runs pscluster {version}, and this is {__version__}; use the same"
            )
        record = msgspec.convert(raw, JobRecord)
        if len(record.hosts) < 2:
            raise ValueError
    except OSError as error:
        raise InputError(
            f"cannot read {folder.record}: {error.strerror}; run this as the user who launched the job"
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
        raise InputError(
            f"{folder.record} is damaged, so the job's hosts are not known; remove it, and use --resume"
        ) from None
    return record
