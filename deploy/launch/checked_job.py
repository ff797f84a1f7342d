"""The steps of preparing a job that `ps-launch` and `ps-node coordinator` share.

Both open the job, check its model and data, and then make their members' configuration from the result.
Neither step starts a process.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import msgspec

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Model
from pscluster.common.node import Charter, NodeConfig
from pscluster.common.protocol.view import Role
from pscluster.common.spec.job import MAX_ARGUMENTS, JobSpec
from pscluster.common.spec.load import load_module
from pscluster.common.spec.text import NOT_UTF8, is_utf8
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch.resume import check_resumable
from pscluster.deploy.membership.tickets import Ticket
from pscluster.deploy.options import JobOptions
from pscluster.deploy.placement.update_site import updating_on_workers
from pscluster.worker.compat.hooks import Hooks, for_coordinator, starting_point, weights_notices
from pscluster.worker.compat.open import OpenedJob, open_job
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.train.declare import check_script, declare
from pscluster.worker.script.modules import module_file

if TYPE_CHECKING:
    from pscluster.worker.compat.snapshots import Snapshot

_CLUSTER_OPTIONS = ("workers", "servers", "zookeeper", "address")
_MAX_ARGUMENT_BYTES = 100_000
"""With more, the run's job.yaml might be too large to read again."""


@dataclass(frozen=True)
class CheckedJob:
    """A job, and what the checks so far have found. Each check returns a new one, or raises InputError.

    `data`, `model` and `graph` are None before `with_model`. They stay None for a script, which declares its
    model only once it runs.
    """

    source: OpenedJob
    snapshot: "Snapshot | None"
    data: DataInfo | None = None
    model: Model | None = None
    graph: Graph | None = None
    start_notices: Sequence[str] = ()
    """What the user should know about the weights or the checkpoint that the job starts from."""

    @classmethod
    def open(cls, options: JobOptions, **cluster: object) -> Self:
        """Reads the job's file. `cluster` has the options, such as `--workers`, that become its keys."""
        given = options.overrides or []
        overrides, snapshot = starting_point(given, options.weights or (), options.snapshot, options.resume)
        for key in (text.partition("=")[0].strip() for text in given):
            section, _, name = key.partition(".")
            if section == "cluster" and name in _CLUSTER_OPTIONS and getattr(options, name, None) is not None:
                raise InputError(f"both --{name} and --set {key} are given; drop one")
        overrides += [
            f"cluster.{key}={json.dumps(value)}" for key, value in cluster.items() if value is not None
        ]
        source = _open_source(options, overrides)
        if options.args:
            source = _with_arguments(source, options.args)
        if script := source.spec.script:
            with source.located():
                check_script(module_file(source.spec.module, script) if source.spec.module else script)
        return cls(source, snapshot)

    @property
    def spec(self) -> JobSpec:
        return self.source.spec

    @property
    def data_json(self) -> str:
        return msgspec.json.encode(self.data).decode() if self.data else ""

    def with_model(self, known: DataInfo | None = None) -> Self:
        """Builds and checks the model. It reads all of the data, unless that is `known` already."""
        if self.spec.script:
            return self
        with self.source.located():
            data, graph, model = declare(self.spec, known)
            return replace(self, data=data, model=model, graph=graph, start_notices=weights_notices(graph))

    def check_snapshot(self) -> None:
        if self.snapshot:
            self.snapshot.check(self.spec, self.graph, self.model)

    def resuming(self, folder: RunFolder) -> Self:
        """Checks that the job can go on from this run. The result has the data as the run knows it."""
        with self.source.located():
            data, notices = check_resumable(folder, self.spec, self.model, self.data)
        return replace(self, data=data, start_notices=notices)

    def install_snapshot(self, folder: RunFolder) -> None:
        """Writes the state of `--snapshot`, if there is one, into the folder as a checkpoint."""
        if self.snapshot and self.graph and self.model:
            self.snapshot.install(folder, self.graph, self.model)

    def hooks(self, folder: RunFolder) -> Hooks:
        return Hooks(self.spec, self.graph, self.model, folder)

    def charter(
        self, folder: RunFolder, data: str, workers: int, servers: int, *, pools: bool = False, **fields: Any
    ) -> Charter:
        """Returns the coordinator's part of the configuration, with these further `fields`.

        If the job `pools`, its members are told that the workers run the update. The run's job.yaml is not.
        """
        job, out = for_coordinator(updating_on_workers(self.spec) if pools else self.spec), str(folder.path)
        return Charter(job, data, out, workers, servers, out_link=folder.follow(), **fields)

    def member_config(self, ticket: Ticket, role: Role, name: str, host: str, **fields: Any) -> NodeConfig:
        """Returns a member's configuration, with the job's limits and these further `fields`."""
        cluster = self.spec.cluster
        return ticket.member_config(
            role,
            name,
            host,
            session_timeout=cluster.session_timeout,
            start_timeout=cluster.start_timeout,
            max_restarts=cluster.max_restarts,
            **fields,
        )


def _open_source(options: JobOptions, overrides: Sequence[str]) -> OpenedJob:
    if options.module is None:
        assert options.job is not None
        return open_job(options.job, overrides)
    if options.job is not None:
        raise InputError(
            f"both -m {options.module} and {options.job} say what to run; drop one. A job file names a "
            "module with `module:`, and a script's own arguments go last, after `--`"
        )
    job = load_module(options.module, overrides)
    return OpenedJob(job.spec, job.path, job.origins)


def _with_arguments(job: OpenedJob, words: list[str]) -> OpenedJob:
    """Returns the job with these `args` in place of its file's. They are never read as YAML."""
    if not job.spec.script:
        raise InputError(
            f"the words after `--` are a script's arguments, and {job.origins.file} has no script; "
            "drop them, or change the job with --set KEY=VALUE"
        )
    if override := job.origins.override_of(("args",)):
        raise InputError(f"both `--` and --set {override} give the script's arguments; drop one")
    for word in words:
        if not is_utf8(word):
            raise InputError(f"the script's argument {word} {NOT_UTF8}")
    if len(words) > MAX_ARGUMENTS or len("".join(words).encode()) > _MAX_ARGUMENT_BYTES:
        raise InputError(
            f"a script takes up to {MAX_ARGUMENTS:,} arguments, of {_MAX_ARGUMENT_BYTES:,} bytes in all; "
            "let it read them from a file"
        )
    return replace(job, spec=job.spec.model_copy(update={"args": list(words)}))
